"""Models with delta nets in the layouts of the torch backends."""

import pytest
import torch

from tests.contract import hybrid, parity, prefixes, trainer
from tests.support.models import tiny_model
from tests.support.worker import Worker
from tinsmith.backends.megatron import import_megatron
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.protocol.settings import BackendConfig

pytestmark = pytest.mark.slow
LAYOUTS = {
    "megatron-tp2": ("megatron", "qwen3.5-text", dict(tensor_parallel_size=2, sampler_tensor_parallel_size=2)),
    "megatron-tp2-pp2": ("megatron", "qwen3.5", dict(tensor_parallel_size=2, pipeline_parallel_size=2)),
    "megatron-dp2": ("megatron", "qwen3.5", dict(data_parallel_size=2, gradient_checkpointing=True)),
    "fsdp-tp4": ("fsdp", "qwen3.5-text", dict(tensor_parallel_size=4, sampler_tensor_parallel_size=4)),
    "fsdp-fsdp2-tp2": ("fsdp", "qwen3.5", dict(fully_sharded_data_parallel_size=2, tensor_parallel_size=2)),
    "fsdp-dp2": ("fsdp", "qwen3.5", dict(data_parallel_size=2)),
}
"""With four ranks, two hold a copy of each key head."""
ORDINARY = "megatron-tp2"


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[pytest.mark.long] * (name != ORDINARY)) for name in LAYOUTS]
)
def worker(request):
    backend, variant, config = LAYOUTS[request.param]
    with Worker(tiny_model(variant), backend, **config) as worker:
        yield worker


class TestLora(parity.LoraParity, hybrid.HybridParity):
    pass


class TestSharedPrefixes(prefixes.SharedPrefixes):
    pass


class TestFullWeights(parity.FullWeightsParity):
    pass


@pytest.mark.long
class TestValueHead(parity.ValueHeadParity):
    pass


@pytest.mark.long
class TestWholeContract(parity.FullWeightsSamplerParity):
    test_a_shared_pass = trainer.TrainerContract.test_tenants_ranks_losses_and_widths_share_a_pass


def test_megatron_refuses_context_parallelism_by_name():
    import_megatron()
    from tinsmith.backends.megatron.layout import transformer_config

    folder = tiny_model("qwen3.5")
    with pytest.raises(UserError, match="context_parallel_size is 2, but the delta nets"):
        transformer_config(read_description(folder), BackendConfig(context_parallel_size=2), torch.float32)
