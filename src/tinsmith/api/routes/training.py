"""Creating models, and the training requests that run on one in the order of their `seq_id`.

A request whose model and number can be read is always acknowledged. If it is invalid its future fails, because an
HTTP error for one chunk of a split batch would hang the SDK for good.
"""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Response

from tinsmith.api.call import PREFIX, Call, Caller, reply
from tinsmith.engine.requests import Forward, Load, MakeSampler, Optimize, Rejected, SaveCheckpoint, Span
from tinsmith.engine.runtime import Runtime
from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.protocol.wire import limits, messages, requests
from tinsmith.protocol.wire.bodies import parse, parse_pass
from tinsmith.protocol.wire.passes import JsonPassRequest, named_images, read_pass
from tinsmith.store.records import Kind

router = APIRouter(prefix=PREFIX)
Work = Forward | Optimize | SaveCheckpoint | MakeSampler | Load


async def _submit(call: Call, runtime: Runtime, turn: requests.Turn, work: Work | Rejected) -> Response:
    if isinstance(work, Forward):
        work = await call.reject_undecodable(named_images(work.examples)) or work
    request_id = await runtime.training.submit(call.owner, turn.model_id, turn.seq_id, work)
    return reply({"request_id": request_id, "model_id": turn.model_id})


def _validated(validate: Callable[[], Work]) -> Work | Rejected:
    """An invalid request is queued as `Rejected`, so that it uses up its number."""
    try:
        return validate()
    except UserError as error:
        return Rejected(str(error))


def _read_json(body: bytes, validate: Callable[[bytes], Work]) -> tuple[requests.Turn, Work | Rejected]:
    return parse(requests.Turn, body), _validated(partial(validate, body))


def _read_protobuf(body: bytes, arch: ModelDescription, backward: bool) -> tuple[requests.Turn, Work | Rejected]:
    message = parse_pass(body)
    turn = parse(requests.Turn, {"model_id": message.model_id, "seq_id": message.seq_id or None})
    if message.forward_only:
        backward = False
    return turn, _validated(partial(_forward, message, arch, backward))


async def _submit_json(call: Call, body: bytes, validate: Callable[[bytes], Work]) -> Response:
    turn, work = await call.decode(_read_json, body, validate)
    return await _submit(call, call.engine.bases.holding(turn.model_id), turn, work)


def _forward(message: messages.Message, arch: ModelDescription, backward: bool) -> Forward:
    checked = read_pass(message, arch)
    spans = tuple(Span(*span) for span in checked.spans)
    return Forward(checked.examples, backward, {"widths": checked.widths}, spans)


def _json_forward(body: bytes, arch: ModelDescription, backward: bool) -> Forward:
    return _forward(parse(JsonPassRequest, body).message(), arch, backward)


def _model_id_in_json(body: bytes) -> str:
    return parse(requests.Turn, body).model_id


def _model_id_in_protobuf(body: bytes) -> str:
    return parse_pass(body).model_id


async def _submit_forward(call: Call, backward: bool) -> Response:
    if "protobuf" not in call.request.headers.get("content-type", ""):
        async with call.receive(limits.JSON_BYTES) as body:
            runtime = await call.base_of(_model_id_in_json, body)
            validate = partial(_json_forward, arch=runtime.arch, backward=backward)
            turn, work = await call.decode(_read_json, body, validate)
            return await _submit(call, runtime, turn, work)
    async with call.receive(limits.BODY_BYTES) as body:
        runtime = await call.base_of(_model_id_in_protobuf, body, protobuf=True)
        turn, work = await call.decode(_read_protobuf, body, runtime.arch, backward, protobuf=True)
        return await _submit(call, runtime, turn, work)


@router.post("/forward_backward")
async def forward_backward(call: Caller) -> Response:
    return await _submit_forward(call, backward=True)


def _optimize(body: bytes) -> Optimize:
    return Optimize(parse(requests.OptimStep, body).adam())


@router.post("/optim_step")
async def optim_step(call: Caller) -> Response:
    return await _submit_json(call, await call.body(), _optimize)


@router.post("/forward")
async def forward(call: Caller) -> Response:
    return await _submit_forward(call, backward=False)


def _save(kind: Kind, body: bytes) -> SaveCheckpoint | MakeSampler:
    request = parse(requests.SaveWeights, body)
    if request.path is not None:
        recipients = tuple(request.age_encryption_recipients or ())
        return SaveCheckpoint(
            kind, request.path, request.ttl_seconds, request.overwrite, request.user_metadata, recipients
        )
    if kind != "sampler_weights" or request.sampling_session_seq_id is None:
        raise UserError("A checkpoint needs a name.")
    return MakeSampler(request.sampling_session_seq_id, request.kind == "inflight")


@router.post("/save_weights_for_sampler")
async def save_weights_for_sampler(call: Caller) -> Response:
    return await _submit_json(call, await call.body(), partial(_save, "sampler_weights"))


@router.post("/save_weights")
async def save_weights(call: Caller) -> Response:
    return await _submit_json(call, await call.body(), partial(_save, "weights"))


@router.post("/save_weights_external")
async def save_weights_external(call: Caller) -> Response:
    return await _submit_json(call, await call.body(), partial(_save, "external_weights"))


def _load(body: bytes) -> Load:
    request = parse(requests.LoadWeights, body)
    return Load(request.path, request.optimizer)


@router.post("/load_weights")
async def load_weights(call: Caller) -> Response:
    """Loads a checkpoint into a model. Without a `model_id`, it creates a model from the checkpoint."""
    body = await call.body()
    target = await call.decode(partial(parse, requests.MaybeOfModel), body)
    if target.model_id is not None:
        return await _submit_json(call, body, _load)
    new = await call.decode(partial(parse, requests.ResumeModel), body)
    runtime = await call.engine.bases.of_checkpoint(call.owner, new.path, new.base_model)
    call.engine.bases.require_new_model(call.owner, new.session_id, new.model_seq_id, runtime)
    request_id = await runtime.training.resume(
        call.owner, new.session_id, new.model_seq_id, new.path, new.optimizer, new.user_metadata, new.head()
    )
    return reply({"request_id": request_id})


@router.post("/create_model")
async def create_model(call: Caller) -> Response:
    new = await call.read(requests.CreateModel)
    runtime = call.engine.bases.named(new.base_model)
    call.engine.bases.require_new_model(call.owner, new.session_id, new.model_seq_id, runtime)
    spec = new.lora_config.spec(new.head() or "logits")
    request_id = await runtime.training.create(call.owner, new.session_id, new.model_seq_id, spec, new.user_metadata)
    return reply({"request_id": request_id})


@router.post("/get_info")
async def get_info(call: Caller) -> Response:
    model_id = (await call.read(requests.OfModel)).model_id
    runtime = call.engine.bases.holding(model_id)
    spec = runtime.training.spec(call.owner, model_id)
    name = runtime.name
    model_data = {"model_name": name, "tokenizer_id": runtime.source, "arch": runtime.arch.family}
    lora = {"is_lora": spec.is_lora, "lora_rank": spec.rank or None}
    return reply({"model_id": model_id, "model_name": name, "model_data": model_data, **lora})


@router.post("/unload_model")
async def unload_model(call: Caller) -> Response:
    request = await call.read(requests.OfModel)
    runtime = call.engine.bases.holding(request.model_id)
    request_id = await runtime.training.unload(call.owner, request.model_id)
    return reply({"request_id": request_id})
