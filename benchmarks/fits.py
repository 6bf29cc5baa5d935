"""Print the table of docs/memory.md: what the fsdp backend's memory plan makes of each model on each card.

    python -m benchmarks.fits

It needs no GPU. Nothing is measured: the figures come from the functions with which a server admits and plans.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.make_model import SHAPES, make_config
from tinsmith.backends.fsdp.memory import passing_bytes
from tinsmith.backends.memory import MemoryPlan, divide_memory
from tinsmith.engine.supervisor.device_plan import weight_bytes
from tinsmith.families import read_description
from tinsmith.families.description import ModelDescription
from tinsmith.families.quantization import BLOCKS, Quantization
from tinsmith.protocol.device_share import GIB, LEAST_WORKING_BYTES, PROCESS_BYTES
from tinsmith.protocol.settings import BackendConfig, WorkerSettings

H100 = 81_079 << 20
MACHINES = {"24 GB": (22_528 << 20, 1), "48 GB": (45_056 << 20, 1), "80 GB": (H100, 1), "Eight of 80 GB": (H100, 8)}
"""The bytes that torch sees of each card, which are fewer than its name says, and how many cards there are."""
QUANTIZED = {
    "qwen3.5-9b": ["nf4"],
    "qwen3.5-27b": ["fp8", "nf4"],
    "qwen3-30b-a3b": ["fp8", "nf4"],
    "qwen3.5-35b-a3b": ["fp8", "nf4"],
    "gpt-oss-20b": ["mxfp4"],
    "gpt-oss-120b": ["mxfp4"],
}


def describe(shape: str) -> ModelDescription:
    with tempfile.TemporaryDirectory() as folder:
        make_config(shape).save_pretrained(folder)
        return read_description(Path(folder))


def plan_on(arch: ModelDescription, card_bytes: int, cards: int = 1) -> MemoryPlan | None:
    """With tensor parallelism over all the cards. `None` if the weights leave too little to work in."""
    config = BackendConfig(tensor_parallel_size=cards, sampler_tensor_parallel_size=cards)
    left = card_bytes - PROCESS_BYTES - weight_bytes(WorkerSettings("", config=config), arch)
    left -= passing_bytes(arch.narrowed(cards), torch.bfloat16, shards=1)
    if left < LEAST_WORKING_BYTES:
        return None
    return divide_memory(left, arch.narrowed(cards), torch.device("cuda"), torch.bfloat16)


def cell(plan: MemoryPlan | None) -> str:
    if plan is None or not plan.largest_rank:
        return "No"
    return f"Rank {min(plan.largest_rank, BackendConfig().max_lora_rank)}; {plan.cache_bytes / GIB:.1f}"


def models() -> Iterator[tuple[str, ModelDescription]]:
    for shape in SHAPES:
        if not shape.startswith("tiny"):
            arch = describe(shape)
            yield f"`{shape}`", arch
            for format in QUANTIZED.get(shape, []):
                yield f"`{shape}` in {format}", replace(arch, quantization=Quantization(format, BLOCKS[format]))


def table() -> str:
    rows = [["Model", "Weights", *MACHINES]]
    for name, arch in models():
        weights = weight_bytes(WorkerSettings(""), arch) / GIB
        rows.append([name, f"{weights:.1f}", *(cell(plan_on(arch, *each)) for each in MACHINES.values())])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


if __name__ == "__main__":
    print(table())
