"""Steering on the JAX runner."""

import pytest

from tests.backends.jax import tools
from tests.contract.steering import SteeringContract

pytestmark = pytest.mark.slow


class TestSteering(SteeringContract):
    @pytest.fixture(scope="class")
    @classmethod
    def sample(cls, folder):
        backend = tools.make_backend(folder, tools.make_layout(folder, decode_sizes=(64,)))
        return lambda jobs: tools.sample(backend, *jobs)
