"""A quantised base model keeps the contract that the same weights keep in a plain one, in every layout."""

import numpy as np
import pytest

from tests.contract import parity, trainer
from tests.contract.tools import FULL, Contract, Tenant
from tests.support.models import HYBRIDS, MIXTURES, VARIANTS, tiny_model
from tests.support.quantized import WIDE, published, rounded_copy
from tests.support.reference import Reference
from tests.support.worker import FailedError, Worker

pytestmark = pytest.mark.slow
TP2 = dict(tensor_parallel_size=2)
EP2 = dict(expert_parallel_size=2)
FSDP2 = dict(fully_sharded_data_parallel_size=2)
SPLIT_SAMPLER = dict(sampler_tensor_parallel_size=2)
CASES = {
    "mxfp4": ("mxfp4", None, {}),
    "qwen3.5-moe-nf4": ("qwen3.5-moe", "nf4", {}),
    "fp8-qwen3": ("fp8-qwen3", None, {}),
    "fp8-separate": ("fp8-separate", None, dict(gradient_checkpointing=True)),
    "fp8-qwen3.5-fsdp2": ("fp8-qwen3.5", None, dict(FSDP2, offload=True)),
    "fp8-qwen3-tp2": ("fp8-qwen3", None, TP2 | SPLIT_SAMPLER),
    "fp8-fused-ep2": ("fp8-fused", "fp8", EP2 | SPLIT_SAMPLER),
    "mxfp4-tp2": ("mxfp4", None, TP2),
    "wide-fp8-tp2-fsdp2": ("wide", "fp8", TP2 | FSDP2),
    "gpt-oss-nf4-fsdp2-ep2": ("gpt-oss", "nf4", FSDP2 | EP2 | SPLIT_SAMPLER),
    "fp8-qwen3.5-nf4": ("fp8-qwen3.5", "nf4", {}),
    "fp8-qwen3-megatron": ("fp8-qwen3", None, dict(TP2, backend="megatron")),
    "mxfp4-jax-ep2": ("mxfp4", None, dict(EP2, backend="jax")),
    "fp8-qwen3.5-jax": ("fp8-qwen3.5", None, dict(backend="jax")),
}
"""The model, the value of `--quantize`, and the layout."""
ORDINARY = ("mxfp4", "qwen3.5-moe-nf4")


@pytest.fixture(
    scope="module", params=[pytest.param(case, marks=[pytest.mark.long] * (case not in ORDINARY)) for case in CASES]
)
def worker(request, tmp_path_factory):
    """Its `base_model`, which the reference loads, is the plain copy."""
    model, quantize, config = CASES[request.param]
    folder = tmp_path_factory.mktemp("models")
    if model == "wide":
        served = plain = tiny_model("qwen3", **WIDE)
    elif model in VARIANTS | HYBRIDS | MIXTURES:
        served = plain = tiny_model(model)
    else:
        served, plain = published(model, folder)
    if quantize and not model.startswith(quantize):
        plain = rounded_copy(plain, quantize, folder / "rounded")
    with Worker(served, settings=dict(quantize=quantize), **config) as worker:
        worker.base_model = plain
        yield worker


class TestLora(parity.LoraParity, parity.SamplerParity):
    pass


@pytest.mark.long
@pytest.mark.parametrize("worker", ["mxfp4", "qwen3.5-moe-nf4"], indirect=True)
class TestTenants(Contract):
    test_a_shared_pass = trainer.TrainerContract.test_tenants_ranks_losses_and_widths_share_a_pass
    test_isolation = trainer.TrainerContract.test_a_nan_tenant_harms_neither_its_neighbours_nor_its_successor


@pytest.mark.parametrize("worker", ["qwen3.5-moe-nf4"], indirect=True)
def test_all_weights_are_not_trained_under_quantize(worker):
    with pytest.raises(FailedError, match=r"--quantize nf4.*cannot train all the weights") as refusal:
        Tenant(worker, FULL).load()
    assert refusal.value.by_user


@pytest.mark.long
@pytest.mark.parametrize("worker", ["mxfp4", "fp8-qwen3.5-fsdp2"], indirect=True)
class TestFullWeightsFromAPublishedModel(parity.FullWeightsParity, parity.FullWeightsSamplerParity):
    def test_a_new_model_has_the_unpacked_weights(self, folder, create):
        np.testing.assert_equal(create(FULL, new=True).read(), Reference(folder, FULL).read())
