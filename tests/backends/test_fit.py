"""What cannot fit is refused early, and what should fit has room. All of it is arithmetic; no GPU is used."""

import contextlib
import json
import os
import re
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
import torch

from benchmarks.fits import H100, cell, describe, models, plan_on, table
from benchmarks.make_model import make_config
from tests.contract.tools import LORA
from tests.support.models import tiny_model
from tinsmith.backends import fsdp, memory
from tinsmith.backends.base import Ranks
from tinsmith.backends.memory import LOGIT_CHUNKS
from tinsmith.engine import Engine, EngineSettings
from tinsmith.engine.supervisor import fit
from tinsmith.engine.supervisor.device_plan import weight_bytes
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.families.quantization import BLOCKS, Quantization
from tinsmith.kernels.routing import RANK_BLOCK
from tinsmith.models.adapter import Adapter
from tinsmith.protocol.device_share import GIB, PROCESS_BYTES
from tinsmith.protocol.settings import BackendConfig, WorkerSettings
from tinsmith.samplers.builtin.sizing import room_for_states
from tinsmith.weights.parameters import ModelSpec, count_adapter_weights

SPARSE = describe("qwen3-30b-a3b")


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """Puts a stand-in for nvidia-smi first on the path. It prints these lines."""

    def install(*lines):
        tool = tmp_path / "nvidia-smi"
        tool.write_text("#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines))
        tool.chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return install


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_downloaded(tmp_path, monkeypatch, cards):
    cards(23028, 23028)
    make_config("qwen3-30b-a3b").save_pretrained(tmp_path / "snapshot")
    asked = []

    def download(name, file, **_):
        asked.append(file)
        return tmp_path / "snapshot" / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: asked.append("the rest"))
    with pytest.raises(UserError, match=r"someone/model needs at least 71.2 GiB on each GPU, .* has 22.5 GiB; give"):
        Engine(EngineSettings(WorkerSettings("someone/model"), tmp_path / "state"))
    assert asked == ["config.json"]


@pytest.mark.parametrize(("backend", "count"), [("fsdp", 4), ("megatron", 8), ("jax", 4)])
def test_the_flags_that_a_refusal_gives_do_help(cards, backend, count):
    cards(23028)
    worker = WorkerSettings("model", backend)
    with pytest.raises(UserError, match=f"on {count} GPUs") as refusal:
        fit.require_fit(worker, SPARSE)
    [advised] = re.findall("--backend-config '(.*)'", str(refusal.value))
    fit.require_fit(replace(worker, config=BackendConfig(**json.loads(advised))), SPARSE)


def test_a_narrower_type_is_advised_where_it_helps(cards):
    cards(81559)
    with pytest.raises(UserError, match="give --dtype bfloat16"):
        fit.require_fit(WorkerSettings("model", dtype="float32"), SPARSE)
    fit.require_fit(WorkerSettings("model"), SPARSE)
    fit.require_fit(WorkerSettings("model", "jax"), SPARSE)


def test_the_finest_quantisation_that_helps_is_advised(cards):
    for mebibytes, quantize in ((49140, "fp8"), (46068, "nf4")):
        cards(mebibytes)
        with pytest.raises(UserError, match=f"give --quantize {quantize}, or give --backend-config"):
            fit.require_fit(WorkerSettings("model"), SPARSE)
        fit.require_fit(WorkerSettings("model", quantize=quantize), SPARSE)


@pytest.mark.parametrize(
    ("shape", "quantize", "card_bytes"), [("qwen3.5-35b-a3b", "fp8", H100), ("qwen3.5-9b", "nf4", 22 * GIB)]
)
def test_a_quantised_model_has_room_for_rl_at_rank_32(shape, quantize, card_bytes):
    plan = plan_on(describe(shape).quantized(quantize), card_bytes)
    assert plan.largest_rank >= 32 and plan.cache_bytes > 3 * GIB
    assert plan.max_tokens(0) >= 512


def test_the_27b_model_has_room_for_rl_at_rank_32_on_an_h100():
    arch = describe("qwen3.5-27b")
    plan = plan_on(arch, H100)
    assert plan.largest_rank >= 32 and plan.max_tokens(0) >= 512
    room = room_for_states(arch, 2, 512, plan.cache_bytes, pending_updates=True)
    assert room.max_sequences >= 32 and room.page_bytes > 2 * GIB


def test_weights_that_leave_no_room_for_any_adapter_are_refused(cards):
    cards(81559)
    packed = replace(describe("gpt-oss-120b"), quantization=Quantization("mxfp4", BLOCKS["mxfp4"]))
    assert weight_bytes(WorkerSettings("model"), packed) < 61 * GIB and fit.SMALLEST_RANK == RANK_BLOCK
    with pytest.raises(UserError, match="on 2 GPUs"):
        fit.require_fit(WorkerSettings("model"), packed)


def test_the_35b_model_is_refused_on_an_h100_before_its_download_unless_it_is_quantised(cards):
    cards(81559)
    with pytest.raises(UserError, match="give --quantize fp8"):
        fit.require_fit(WorkerSettings("model"), describe("qwen3.5-35b-a3b"))
    fit.require_fit(WorkerSettings("model", quantize="fp8"), describe("qwen3.5-35b-a3b"))


@pytest.mark.long
def test_the_check_before_a_download_agrees_with_the_memory_plan(monkeypatch):
    """nvidia-smi lists about half a GiB more than torch sees."""
    for card_bytes in (22 * GIB, 44 * GIB, H100):
        monkeypatch.setattr(fit, "find_memory", lambda _, size=card_bytes: fit.Memory(size + GIB // 2, on_gpu=True))
        for _, arch in models():
            refused = cell(plan_on(arch, card_bytes)) == "No"
            with pytest.raises(UserError) if refused else contextlib.nullcontext():
                fit.require_fit(WorkerSettings("model"), arch)


def test_ranks_on_a_cpu_share_the_hosts_memory(monkeypatch):
    monkeypatch.setattr(fit, "_host_memory", lambda: fit.Memory(128 * GIB, on_gpu=False))
    worker = WorkerSettings("model", device="cpu")
    fit.require_fit(worker, SPARSE)
    with pytest.raises(UserError, match=r"227.5 GiB of host memory, and this machine has 128.0 GiB"):
        fit.require_fit(replace(worker, config=BackendConfig(data_parallel_size=2)), SPARSE)


def test_a_gpu_of_unknown_size_is_left_to_the_worker(cards):
    cards("[N/A]")
    assert fit.find_memory(WorkerSettings("model", device="cuda")) is None


def test_expert_parallelism_divides_only_the_trainers_experts():
    worker = WorkerSettings("model", config=BackendConfig(expert_parallel_size=8, sampler_tensor_parallel_size=8))
    experts = 2 * 48 * 128 * 3 * 2048 * 768
    whole = weight_bytes(WorkerSettings("model"), SPARSE)
    assert weight_bytes(worker, SPARSE) == (whole - experts) + experts // 8 + whole // 8


@pytest.mark.parametrize("variant", ["qwen3.5", "qwen3.5-moe", "gpt-oss"])
def test_the_plan_counts_the_rows_that_an_adapter_has(variant):
    arch = read_description(tiny_model(variant))
    adapter = Adapter(arch, ModelSpec(3), torch.device("cpu"), torch.float32)
    assert adapter.matrix.numel() == count_adapter_weights(arch, 3)


@pytest.mark.parametrize("card_bytes", [H100, 94 * GIB, 140 * GIB])
def test_the_30b_model_has_room_for_an_adapter_of_rank_32_beside_all_its_shares(card_bytes):
    plan = plan_on(SPARSE, card_bytes)
    weights = count_adapter_weights(SPARSE, 32)
    training, snapshots = (18 + 4) * weights, 2 * 2 * weights
    per_token = plan.token_bytes / (memory.recomputation_gain(SPARSE, 48) if plan.recomputed_tokens else 1)
    activations = plan.max_tokens(0) * per_token + LOGIT_CHUNKS * plan.logit_rows * SPARSE.vocab_size * 2
    frozen = weight_bytes(WorkerSettings("model"), SPARSE) + PROCESS_BYTES
    assert frozen + training + snapshots + activations + plan.cache_bytes < card_bytes - GIB / 2
    assert plan.largest_rank >= 32 and plan.adapter_bytes >= 18 * weights
    assert plan.max_tokens(0) >= 2048 and not plan.needs_cache(0, longest_datum=2048)
    assert plan.cache_bytes > 40_000 * 48 * 2 * 4 * 128 * 2  # The keys and values of so many tokens.


def test_an_adapter_that_cannot_fit_is_refused_with_the_rank_that_can():
    with pytest.raises(
        UserError, match=r"rank 33 needs 20.\d GiB .* 15.\d GiB are left for it; lower the rank to 32, or"
    ):
        plan_on(SPARSE, H100).require_adapter(33, "more")


def test_a_cramped_trainer_refuses_a_large_adapter_and_goes_on(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda _: 12 << 20)
    folder = tiny_model("qwen3-moe")
    trainer = fsdp.build(WorkerSettings(str(folder), device="cpu"), folder, Ranks()).trainer
    with pytest.raises(UserError, match="An adapter of rank 256 needs"):
        trainer.create("large", ModelSpec(256))
    trainer.create("small", LORA)


def test_the_manual_has_the_table_as_it_is_calculated():
    assert table() in (Path(__file__).parents[2] / "docs" / "memory.md").read_text(), "Run python -m benchmarks.fits."
