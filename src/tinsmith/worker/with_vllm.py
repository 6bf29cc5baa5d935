"""Building any backend with vLLM in place of its own sampler."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from tinsmith.backends.base import Backend, Ranks, Trainer
from tinsmith.errors import UserError
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.protocol.training import Examples, Segment
from tinsmith.samplers.remote.checks import Probe
from tinsmith.samplers.remote.pool import Server, ServerPool
from tinsmith.samplers.remote.sampler import FollowerSampler, RemoteSampler
from tinsmith.samplers.remote.snapshots import SnapshotStore
from tinsmith.samplers.vllm.process import SEQUENCES, VllmProcess, server_flags
from tinsmith.weights.architecture import Architecture, read_architecture
from tinsmith.weights.parameters import ModelSpec

PROBE_TOKENS = 33
Build = Callable[[WorkerSettings, Path, Ranks], Backend]


def build_with_vllm(build: Build, settings: WorkerSettings, folder: Path, ranks: Ranks) -> Backend:
    """A server of our own starts first, so that the trainer plans with the memory that it leaves."""
    arch, config, vllm = read_architecture(folder), settings.config, settings.vllm
    assert vllm
    if arch.classifier:
        raise UserError("The base model is a classifier, which cannot be sampled from; leave out the vLLM flags.")
    if vllm.urls and config.sampler_tensor_parallel_size != 1:
        raise UserError("A running vLLM cannot honour sampler_tensor_parallel_size; give it --tensor-parallel-size.")
    trainers = config.model_copy(update={"sampler_tensor_parallel_size": 1, "sample_max_num_sequences": None})
    if ranks.rank:
        backend = build(replace(settings, config=trainers), folder, ranks)
        _probe(backend.trainer, arch)
        return replace(backend, sampler=FollowerSampler())
    assert settings.scratch_dir
    scratch = settings.scratch_dir.absolute()
    process = None if vllm.urls else VllmProcess(vllm.python, server_flags(settings, vllm, folder), scratch / "vllm")
    servers = [Server(f"The vLLM at {url}", url) for url in vllm.urls]
    servers += [Server("vLLM", process.address, process.kill)] if process else []
    backend = build(replace(settings, config=trainers), folder, ranks)
    store = SnapshotStore(scratch / "vllm-snapshots", arch)
    tokens, (scores,) = _probe(backend.trainer, arch)
    fleet = ServerPool(servers, store, Probe(tokens, scores[:, 0]), config.sample_max_num_sequences or SEQUENCES)
    try:
        sampler = RemoteSampler(fleet, store, folder)
    except UserError as error:  # The log goes with the scratch folder.
        raise UserError(f"{error} {process.why()}" if process else str(error)) from None
    capabilities = replace(backend.capabilities, max_sample_tokens=min(sampler.max_tokens, arch.context_length))
    return Backend(backend.trainer, sampler, capabilities)


def _probe(trainer: Trainer, arch: Architecture) -> tuple[np.ndarray, list[np.ndarray]]:
    """A random text, and its scores under an adapter of zeros. All ranks must take part."""
    tokens = np.random.default_rng(0).integers(arch.vocab_size, size=PROBE_TOKENS, dtype=np.int32)
    weights = {"weights": np.ones((PROBE_TOKENS - 1, 1), np.float32)}
    examples = Examples(
        np.array([len(tokens) - 1], np.int32), tokens[:-1], tokens[1:, None], "cross_entropy", {}, weights
    )
    trainer.create("", ModelSpec(rank=1))
    scores = trainer.run([Segment("", examples)], backward=False)
    trainer.delete("")
    return tokens, scores
