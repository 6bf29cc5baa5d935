"""The contract on images, in the layouts of the `fsdp` backend."""

import pytest

from tests.contract import images
from tests.support.models import tiny_model
from tests.support.worker import Worker

pytestmark = pytest.mark.slow
LAYOUTS = {
    "one-device": {},
    "one-gpu": dict(settings={"device": "cuda"}),
    "dp2-split": dict(data_parallel_size=2, max_tokens_per_micro_batch=24, gradient_checkpointing=True),
    "fsdp2-tp2": dict(fully_sharded_data_parallel_size=2, tensor_parallel_size=2, sampler_tensor_parallel_size=2),
}
MARKS = {"one-device": [], "one-gpu": [pytest.mark.gpu]}


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=MARKS.get(name, pytest.mark.long)) for name in LAYOUTS]
)
def worker(request):
    with Worker(tiny_model("qwen3.5"), **LAYOUTS[request.param]) as worker:
        yield worker


class TestLora(images.ImageParity):
    pass


class TestFullWeights(images.FullWeightsImageParity):
    pass
