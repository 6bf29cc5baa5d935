"""The one contract that every backend, layout and sampler keeps, tested on a real worker process.

A backend's test file defines a `worker` fixture and subclasses what applies:

    @pytest.fixture(scope="module")
    def worker():
        with Worker(tiny_model("qwen3"), "jax", tensor_parallel_size=2) as worker:
            yield worker

    class TestBackend(LoraParity, TrainerContract, SamplerParity, SamplerContract):
        pass

- `parity.py`: `LoraParity`, `FullWeightsParity`, `ValueHeadParity`, `FullValueParity`, and `SamplerParity` with
  `FullWeightsSamplerParity`. They are short, for every family and layout. Each sets `spec`, so give each its own class.
- `trainer.py`: `TrainerContract`, `FullWeightsContract`, `ValueHeadContract`; and `RewardModelContract`, whose worker
  has a classifier as its base model.
- `prefixes.py`: `SharedPrefixes`, for a backend that computes a shared prefix once.
- `sampler.py`: `SamplerContract`.

Everything is compared with transformers, PEFT and torch, checkpoints included, so any two layouts also agree with
each other. The reference's results are computed once for each test process.
"""

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{module}" for module in ("tools", "parity", "trainer", "sampler")))
