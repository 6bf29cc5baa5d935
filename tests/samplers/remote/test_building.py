"""Which models a remote sampler takes, what it writes for a server, and what it leaves to the trainer."""

import dataclasses
import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.contract.tools import UNEVEN_LORA
from tests.support.models import tiny_model
from tinsmith.backends import memory
from tinsmith.backends.base import Ranks
from tinsmith.backends.fsdp import FsdpBuilder
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.families.blocks import MlpConfig
from tinsmith.families.tensors import lora_names
from tinsmith.protocol.settings import RemoteSamplerSettings, WorkerSettings
from tinsmith.samplers.remote.limits import require_tested_model
from tinsmith.samplers.remote.snapshots import SnapshotStore
from tinsmith.weights.parameters import trainable_shapes
from tinsmith.weights.peft import CONFIG, TENSORS
from tinsmith.worker.remote_sampler import build_with_remote_sampler

FREE_BYTES = 1 << 30


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("qwen3.5", "SGLang cannot yet sample for a qwen3_5 model: it has not been tested with DeltaNet blocks"),
        ("mistral", "SGLang would ignore this model's sliding window"),
        ("llama-linear", "SGLang would ignore this model's mlp_bias"),
    ],
)
def test_a_model_that_sglang_would_get_wrong_is_refused_before_anything_starts(variant, message):
    settings = WorkerSettings("model", remote_sampler=RemoteSamplerSettings(kind="sglang"))
    with pytest.raises(UserError, match=message):
        build_with_remote_sampler(None, settings, tiny_model(variant), Ranks())


def test_a_new_kind_of_block_is_refused_until_it_is_listed():
    class NovelConfig(MlpConfig):
        pass

    arch = read_description(tiny_model("qwen3"))
    require_tested_model(arch, "vLLM")
    last = dataclasses.replace(arch.layers[-1], mlp=NovelConfig(64, 96))
    with pytest.raises(UserError, match="not been tested with Novel blocks"):
        require_tested_model(arch.with_layers([*arch.layers[:-1], last]), "vLLM")


def test_an_adapter_on_part_of_a_fused_product_is_filled_up_with_zeros(tmp_path):
    arch = read_description(tiny_model("qwen3"))
    own = {name: np.ones(shape, np.float32) for name, shape in trainable_shapes(arch, UNEVEN_LORA).items()}
    folder = SnapshotStore(tmp_path, arch).write(UNEVEN_LORA, own.items()).adapter
    written = load_file(folder / TENSORS)
    missing = ("1.mlp.gate_proj", "3.mlp.gate_proj", "3.self_attn.k_proj")
    zeros = {name for module in missing for name in lora_names(f"model.layers.{module}")}
    assert written.keys() == own.keys() | zeros
    assert {name for name, tensor in written.items() if not tensor.any()} == zeros
    assert {"gate_proj", "k_proj"} <= set(json.loads((folder / CONFIG).read_text())["target_modules"])


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_fsdp_gives_the_caches_share_of_memory_to_the_activations(kind, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: FREE_BYTES)

    def plan(remote):
        settings = WorkerSettings("model", device="cpu", remote_sampler=remote)
        return FsdpBuilder(settings, tiny_model("qwen3"), Ranks())._plan

    builtin = plan(None)
    remote = plan(RemoteSamplerSettings(kind=kind))
    assert builtin.cache_bytes == int(FREE_BYTES * memory.HOST_SHARE * memory.CACHE_SHARE)
    assert remote.cache_bytes == 0
    gained = (remote.activation_tokens - builtin.activation_tokens) * remote.token_bytes
    assert gained == pytest.approx(builtin.cache_bytes, abs=remote.token_bytes)
