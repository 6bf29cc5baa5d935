"""Every Triton kernel compiles for each kind of GPU, and fits into it. No GPU is needed."""

import ast
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.kernels.compiling import GPUS, compile_for
from tests.kernels.launches import Model
from tinsmith import kernels
from tinsmith.kernels import tiles

pytestmark = pytest.mark.slow

TENSOR_MEMORY_COLUMNS = 512
"""What a B200 has. Other GPUs have no tensor memory, and their kernels ask for none."""
TUNED_GPUS = ["H100", *(pytest.param(gpu, marks=pytest.mark.long) for gpu in ("A100", "4090", "B200"))]
USUAL_MODEL = Model(torch.bfloat16, head_dim=128, window=None)
MODELS = {
    "bfloat16": USUAL_MODEL,
    "bfloat16-wide": Model(torch.bfloat16, head_dim=256, window=None),
    "bfloat16-window": Model(torch.bfloat16, head_dim=128, window=4096),
    "bfloat16-narrow-sinks": Model(torch.bfloat16, head_dim=64, window=128, has_sinks=True),
    "float32": Model(torch.float32, head_dim=128, window=None),
    "float32-wide-window": Model(torch.float32, head_dim=256, window=512),
}


def cases():
    for gpu in GPUS:
        for name, model in MODELS.items():
            is_usual = gpu == "H100" and model == USUAL_MODEL
            yield pytest.param(gpu, model, id=f"{gpu}-{name}", marks=() if is_usual else pytest.mark.long)


@pytest.fixture(scope="module")
def compiled():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            patch.setenv("TRITON_DISABLE_LINE_INFO", "1")  # It only takes time.
            process.submit(int).result()  # This starts the process.
        yield lambda gpu, model: process.submit(compile_for, gpu, model).result()


def kernels_in_source():
    """The functions under `triton.jit` that no other such function uses."""
    folder = Path(kernels.__file__).parent
    defined = set()
    used = set()
    for file in folder.rglob("*.py"):
        module = ".".join(file.relative_to(folder).with_suffix("").parts)
        nodes = list(ast.walk(ast.parse(file.read_text())))
        origins = {}
        for statement in (node for node in nodes if isinstance(node, ast.ImportFrom)):
            origins |= {alias.name: statement.module.removeprefix("tinsmith.kernels.") for alias in statement.names}
        for function in filter(is_under_jit, nodes):
            defined.add(f"{module}.{function.name}")
            names = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
            used |= {f"{origins.get(name, module)}.{name}" for name in names}
    return defined - used


def is_under_jit(node):
    return isinstance(node, ast.FunctionDef) and any("jit" in ast.unparse(each) for each in node.decorator_list)


def test_every_kernel_is_covered(compiled):
    covered = {kernel.name for kernel in compiled("H100", USUAL_MODEL)}
    in_source = kernels_in_source()
    assert "attention_triton._forward" in in_source
    assert not in_source - covered, (
        "Every kernel must be compiled here. For a new one, add to tests/kernels/launches.py a function that makes the "
        "call which launches it, on CPU tensors of zeros, and list that function in LAUNCHES."
    )


@pytest.mark.parametrize(("gpu", "model"), list(cases()))
def test_every_kernel_compiles_and_fits(compiled, gpu, model):
    launched = compiled(gpu, model)
    assert not [kernel for kernel in launched if kernel.overwritten_operands], "See tests/kernels/races.py."
    limit = GPUS[gpu].shared_memory
    too_large = [
        kernel
        for kernel in launched
        if kernel.shared_memory > limit or kernel.tensor_memory_columns > TENSOR_MEMORY_COLUMNS
    ]
    assert not too_large, (
        f"The {gpu} has {limit} bytes of shared memory. Give these kernels smaller tiles or fewer stages there, "
        "with has_memory or fit_pipeline from tinsmith.kernels.tiles."
    )


@pytest.mark.parametrize("gpu", TUNED_GPUS)
def test_bfloat16_keeps_the_tiles_that_were_tuned_on_an_h100(compiled, gpu):
    settings = {kernel.name: kernel.settings for kernel in compiled(gpu, USUAL_MODEL)}
    prefill_stages = 5 if GPUS[gpu].shared_memory >= tiles.LARGE_MEMORY else 3
    for name, tuned in {
        "attention_triton._forward": dict(TILE=64, STEP=64, num_warps=4, num_stages=3),
        "attention_triton._query_backward": dict(TILE=64, STEP=32, num_warps=4, num_stages=3),
        "attention_triton._key_backward": dict(TILE=64, STEP=32, num_warps=4, num_stages=3),
        "paged_attention_triton._prefill": dict(ROWS=64, KEYS=64, num_warps=4, num_stages=prefill_stages),
        "decode_attention_triton._decode": dict(KEYS=32, num_warps=1, num_stages=3),
        "lora_triton._shrink_kernel": dict(BYTES=512, num_warps=4, num_stages=4),
        "lora_triton._outer_kernel": dict(ROWS=64, COLUMNS=128, num_warps=4, num_stages=3),
    }.items():
        assert tuned.items() <= settings[name].items(), name
