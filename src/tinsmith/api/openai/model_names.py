"""What the `model` of a request stands for: a base model, a checkpoint's path, or both joined by a semicolon."""

from tinsmith.api.call import Call
from tinsmith.api.openai.options import read_body
from tinsmith.engine.bases import Bases
from tinsmith.engine.runtime import Runtime
from tinsmith.errors import NotFoundError, UserError
from tinsmith.protocol.wire.fields import Request, Text

CHECKPOINT = "tinker://"


class _Named(Request):
    model: Text


async def find_model(call: Call, model: str) -> tuple[Runtime, str | None]:
    """The base model to sample on, and the path of the checkpoint if there is one."""
    bases = call.engine.bases
    first, _, rest = model.partition(";")
    runtime = None
    if not first.startswith(CHECKPOINT):
        runtime = _served(bases, first)
        if not rest.startswith(CHECKPOINT):
            if rest and _served(bases, rest) is not runtime:
                raise UserError("The model names more than one base model.")
            return runtime, None
        model = rest
    if f";{CHECKPOINT}" in model:
        raise UserError("The model names more than one checkpoint.")
    path, _, last = model.rpartition(";")
    trailing = bases.find(last) if path else None
    if trailing is None:  # A checkpoint's own name may hold semicolons too.
        path = model
    elif runtime not in (None, trailing):
        raise UserError("The model names more than one base model.")
    return runtime or trailing or await bases.of_checkpoint(call.owner, path), path


def _served(bases: Bases, name: str) -> Runtime:
    try:
        return bases.named(name)
    except UserError as error:
        raise NotFoundError(str(error)) from None


async def base_model_of(call: Call, body: bytes) -> Runtime:
    """The base model whose tokenizer and limits the rest of a request's body is read with."""
    if not call.engine.bases.several:  # This spares reading the body twice.
        return call.engine.bases.first
    runtime, _ = await find_model(call, await call.decode(_model_in, body))
    return runtime


def _model_in(body: bytes) -> str:
    return read_body(_Named, body).model
