"""What must hold for any bytes at all. `python -m tests.protocol.decoding CORPUS -max_total_time=60` fuzzes it.

That command needs `pip install atheris`.
"""

import contextlib
import inspect
import sys
from pathlib import Path

import numpy as np
import orjson
import zstandard

from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.losses import LOSSES
from tinsmith.protocol.wire import bodies, fields, limits, passes, requests, results, samples, tensors

ARCH = ModelDescription(
    family="llama",
    vocab_size=50,
    hidden_size=8,
    layers=(),
    norm_eps=1e-6,
    context_length=64,
    tied_embeddings=False,
    end_tokens=(0,),
    classifier=False,
)
SMALL = [kind for kind in vars(requests).values() if isinstance(kind, type) and issubclass(kind, fields.Request)]


def within_vocabulary(tokens, lowest=0):
    return tokens.dtype == np.int32 and ((tokens >= lowest) & (tokens < ARCH.vocab_size)).all()


def check_pass(message):
    checked = passes.read_pass(message, ARCH)
    examples, loss = checked.examples, LOSSES[checked.examples.loss]
    assert within_vocabulary(examples.tokens) and within_vocabulary(examples.targets)
    assert 1 <= examples.lengths.min() <= examples.lengths.max() <= ARCH.context_length
    assert examples.lengths.sum() == len(examples.tokens) == len(examples.targets)
    assert examples.targets.size <= limits.CELLS
    assert examples.config.keys() == loss.config.keys() and np.isfinite(list(examples.config.values())).all()
    assert examples.inputs.keys() == {*loss.inputs, *loss.optional_inputs}
    for name, values in examples.inputs.items():
        assert (values.shape, values.dtype) == (examples.targets.shape, np.float32)
        assert name in loss.optional_inputs or np.isfinite(values).all()
    for datum, position, length, _, offset in checked.spans:
        assert 0 <= position < position + length <= examples.lengths[datum] and offset >= 0
    results.write_pass(examples.targets.astype(np.float32), examples.lengths, checked.widths, examples.loss, {})


def check_sample(body):
    job, _ = samples.read_sample(bodies.parse(samples.SampleRequest, body), ARCH, ARCH.context_length)
    assert within_vocabulary(job.prompt) and within_vocabulary(np.int32(job.stop_tokens))
    assert 0 < len(job.prompt) < len(job.prompt) + job.max_tokens <= ARCH.context_length
    assert 0 <= job.seed < 2**63 and 0 < job.top_p <= 1 and 0 <= job.top_k < ARCH.vocab_size
    if job.scoring:
        assert 1 <= job.scoring.first < len(job.prompt)
    if job.scoring and (targets := job.scoring.targets) is not None:
        assert within_vocabulary(targets, -1) and len(targets) == len(job.prompt) - job.scoring.first


DECODERS = [
    lambda body: check_pass(bodies.parse_pass(body)),
    lambda body: check_pass(bodies.parse(passes.JsonPassRequest, body).message()),
    check_sample,
    lambda body: bodies.decompress(body, 2**16),
    lambda body: bodies.parse(SMALL[len(body) % len(SMALL)], body),
]


def decode(content):
    """The first byte picks a decoder. Returns whether the rest was accepted."""
    with contextlib.suppress(UserError):
        DECODERS[content[0] % len(DECODERS) if content else 0](content[1:])
        return True
    return False


def seeds():
    """Valid inputs, to be mutated."""
    tokens, vector = {"chunks": [{"tokens": [1, 2]}]}, {"data": [3, 4], "dtype": "int64"}
    sparse = vector | {"shape": [2, 3], "sparse_crow_indices": [0, 1, 2], "sparse_col_indices": [2, 0]}
    floats = {"dtype": "float32"}
    policy = {"target_tokens": vector, "logprobs": vector | floats, "advantages": vector | floats}
    for loss, inputs, config in [
        ("cross_entropy", {"target_tokens": sparse, "weights": sparse | floats}, {}),
        ("ppo", policy, {"clip_low_threshold": 0.5}),
        ("value", {"returns": vector, "weights": vector, "values": vector}, {}),
        ("stable_reinforce", policy, {}),
    ]:
        data = [{"model_input": tokens, "loss_fn_inputs": inputs}] * 2
        body = orjson.dumps({"forward_input": {"data": data, "loss_fn": loss, "loss_fn_config": config}})
        message = bodies.parse(passes.JsonPassRequest, body).message()
        for datum in message.data:
            datum.target_spans.add(prompt={"length": 1})
            datum.target_spans.add(sampled={"sequence_id": "s", "offset": 3, "length": 1})
        yield b"\0" + message.SerializeToString()
        if loss != "stable_reinforce":
            yield b"\1" + body
    sample = {"sampling_session_id": "s", "seq_id": 1, "prompt": {"chunks": tokens["chunks"] + [{"tokens": [7]}]}}
    sample |= {"prompt_logprobs": True, "prompt_logprobs_last_n": 1, "topk_prompt_logprobs": 2}
    params = {"max_tokens": 9, "seed": 1, "stop": [4], "temperature": 0.5, "top_k": 3, "top_p": 0.5}
    for targets in (sparse, vector, None):
        yield b"\2" + orjson.dumps(sample | {"sampling_params": params, "target_prompt_logprobs": targets})
    yield b"\3" + zstandard.compress(body)


if __name__ == "__main__":
    import atheris

    for module in (bodies, fields, passes, samples, tensors):
        for member in vars(module).values():
            if inspect.isfunction(member) and member.__module__ == module.__name__:
                atheris.instrument_func(member)
    Path(sys.argv[1]).mkdir(exist_ok=True)
    for index, seed in enumerate(seeds()):
        Path(sys.argv[1], f"seed-{index}").write_bytes(seed)
    atheris.Setup(sys.argv, atheris.instrument_func(decode))
    atheris.Fuzz()
