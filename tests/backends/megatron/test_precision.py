"""bfloat16 on CPU ranks, and both types on one GPU."""

import numpy as np
import pytest

from tests.contract import parity
from tests.contract.tools import FULL, FULL_VALUE, LORA, STEPS, VALUE, Contract, expected_steps
from tests.support.models import tiny_model
from tests.support.tenants import distance, flat
from tests.support.worker import Worker

ON_CPU = dict(pipeline_parallel_size=2, override_transformer_config={"fp32_residual_connection": True})
ON_GPU = dict(max_tokens_per_micro_batch=64, sample_max_num_sequences=4, enforce_eager=True)


class TestBfloat16(Contract):
    @pytest.fixture(
        scope="class",
        params=[
            pytest.param(ON_CPU, marks=pytest.mark.long, id="cpu"),
            pytest.param(ON_GPU, marks=pytest.mark.gpu, id="gpu"),
        ],
    )
    @classmethod
    def worker(cls, request):
        with Worker(tiny_model("qwen3"), "megatron", settings={"dtype": "bfloat16"}, **request.param) as worker:
            yield worker

    @pytest.mark.parametrize("spec", [LORA, FULL, VALUE, FULL_VALUE], ids=["lora", "full", "value", "full-value"])
    def test_two_steps_stay_near_float32(self, folder, create, spec):
        tenant = create(spec)
        for adam, expected in zip(STEPS[:2], expected_steps(folder, spec), strict=False):
            assert 0 < np.abs(tenant.run(expected.examples) - expected.scores).mean() < 0.04
            assert distance(flat(tenant.read("gradients")), flat(expected.gradients)) < 0.1
            tenant.step(adam)


@pytest.fixture(scope="module")
def worker():
    with Worker(tiny_model("qwen3"), "megatron", offload=True, gradient_checkpointing=True, **ON_GPU) as worker:
        yield worker


@pytest.mark.gpu
class TestLoraInFloat32(parity.LoraParity, parity.SamplerParity):
    pass


@pytest.mark.gpu
class TestFullWeightsInFloat32(parity.FullWeightsParity, parity.FullWeightsSamplerParity):
    pass
