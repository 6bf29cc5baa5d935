"""A backend within the test's own process, on one device."""

from dataclasses import replace

from tests.contract.tools import trained_weights
from tinsmith.backends.base import Ranks
from tinsmith.backends.jax import build_on
from tinsmith.backends.jax.devices import choose_layout, start_jax
from tinsmith.families import read_description
from tinsmith.protocol.settings import BackendConfig, WorkerSettings

SPARE_BYTES = 96 << 20


def make_layout(folder, dtype="float32", kernels=False, **sizes):
    start_jax(BackendConfig(), Ranks())
    layout, _ = choose_layout(WorkerSettings(str(folder), "jax", dtype=dtype), read_description(folder))
    return replace(layout, kernels=kernels, expert_kernels=kernels, sizes=replace(layout.sizes, **sizes))


def make_backend(folder, layout, **config):
    return build_on(layout, SPARE_BYTES, WorkerSettings(str(folder), "jax", BackendConfig(**config)), folder)


def add_model(backend, folder, model_id, spec):
    backend.trainer.create(model_id, spec)
    backend.trainer.write(model_id, "weights", trained_weights(folder, spec).items())


def sample(backend, *jobs):
    for job_id, job in enumerate(jobs):
        backend.sampler.submit(job_id, job)
    results = {}
    while backend.sampler.busy:
        results.update(backend.sampler.step())
    return [results[job_id] for job_id in range(len(jobs))]
