"""Building any backend with vLLM or SGLang in place of its own sampler."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from tinsmith.backends.base import Backend, Ranks, Trainer
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.families.description import ModelDescription
from tinsmith.protocol.settings import RemoteSamplerSettings, ServerKind, WorkerSettings
from tinsmith.protocol.training import Examples, Segment
from tinsmith.samplers.remote.checks import Probe
from tinsmith.samplers.remote.limits import require_tested_model
from tinsmith.samplers.remote.pool import Server
from tinsmith.samplers.remote.process import SEQUENCES, SupervisedProcess
from tinsmith.samplers.remote.sampler import FollowerSampler, RemoteSampler
from tinsmith.samplers.remote.snapshots import SnapshotStore
from tinsmith.samplers.sglang import abilities as sglang_abilities
from tinsmith.samplers.sglang import process as sglang_process
from tinsmith.samplers.sglang.dialect import SglangPool
from tinsmith.samplers.vllm import process as vllm_process
from tinsmith.samplers.vllm.dialect import VllmPool
from tinsmith.weights.parameters import ModelSpec

PROBE_TOKENS = 33
Build = Callable[[WorkerSettings, Path, Ranks], Backend]


@dataclass(frozen=True)
class Dialect:
    """All that differs between the kinds of inference server."""

    pool: type[VllmPool] | type[SglangPool]
    process: Callable[[str | None, list[str], Path, Callable[[], None]], SupervisedProcess]
    flags: Callable[[WorkerSettings, RemoteSamplerSettings, Path], list[str]]
    require_model: Callable[[ModelDescription], None] = lambda arch: None


DIALECTS: dict[ServerKind, Dialect] = {
    "vllm": Dialect(VllmPool, vllm_process.VllmProcess, vllm_process.server_flags),
    "sglang": Dialect(
        SglangPool, sglang_process.SglangProcess, sglang_process.server_flags, sglang_abilities.require_model
    ),
}


def build_with_remote_sampler(build: Build, settings: WorkerSettings, folder: Path, ranks: Ranks) -> Backend:
    """The trainer that `build` makes, with a sampler that talks to inference servers from rank 0."""
    arch = read_description(folder)
    config = settings.config
    remote = settings.remote_sampler
    assert remote
    dialect = DIALECTS[remote.kind]
    require_tested_model(arch, remote.name)
    dialect.require_model(arch)
    if remote.urls and config.sampler_tensor_parallel_size != 1:
        raise UserError(
            f"A running {remote.name} cannot honour sampler_tensor_parallel_size; give it --tensor-parallel-size."
        )

    if ranks.rank != 0:
        backend = build(_without_sampler_keys(settings), folder, ranks)
        _score_probe(backend.trainer, arch.vocab_size)
        return replace(backend, sampler=FollowerSampler())

    assert settings.scratch_dir
    scratch = settings.scratch_dir.absolute()
    require_same_base = partial(_require_same_base, settings)
    process = None
    if remote.urls:
        servers = [Server(f"The {remote.name} at {url}", url) for url in remote.urls]
    else:
        # It starts before the trainer, which then plans with the memory that is left.
        flags = dialect.flags(settings, remote, folder)
        process = dialect.process(remote.python, flags, scratch / remote.kind, require_same_base)
        servers = [Server(remote.name, process.address, restart=process.kill, key=process.key)]

    backend = build(_without_sampler_keys(settings), folder, ranks)
    store = SnapshotStore(scratch / f"{remote.kind}-snapshots", arch, remote.name, require_same_base)
    tokens, (scores,) = _score_probe(backend.trainer, arch.vocab_size)
    pool = dialect.pool(servers, store, Probe(tokens, scores[:, 0]), config.sample_max_num_sequences or SEQUENCES)
    try:
        sampler = RemoteSampler(pool, store, folder)
    except UserError as error:
        if process is None:
            raise
        # The log is quoted, because it goes with the scratch folder.
        raise UserError(f"{error} {process.why()}") from None
    max_sample_tokens = min(sampler.max_tokens, arch.context_length)
    return Backend(backend.trainer, sampler, replace(backend.capabilities, max_sample_tokens=max_sample_tokens))


def _require_same_base(settings: WorkerSettings) -> None:
    """A server reads the base model's folder again when it restarts, or goes back to it. A running one has its own."""
    if settings.base_identity and settings.remote_sampler and not settings.remote_sampler.urls:
        settings.base_identity.require_unchanged()


def _without_sampler_keys(settings: WorkerSettings) -> WorkerSettings:
    """These keys are the server's to honour, and a backend might refuse them."""
    config = settings.config.model_copy(update={"sampler_tensor_parallel_size": 1, "sample_max_num_sequences": None})
    return replace(settings, config=config)


def _score_probe(trainer: Trainer, vocab_size: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """A random text, and its scores under an adapter of zeros. All ranks must take part, and rank 0's scores count."""
    tokens = np.random.default_rng(0).integers(vocab_size, size=PROBE_TOKENS, dtype=np.int32)
    length = PROBE_TOKENS - 1
    examples = Examples(
        lengths=np.array([length], np.int32),
        tokens=tokens[:-1],
        targets=tokens[1:, None],
        loss="cross_entropy",
        config={},
        inputs={"weights": np.ones((length, 1), np.float32)},
    )
    model_id = ""
    trainer.create(model_id, ModelSpec(rank=1))
    scores = trainer.run([Segment(model_id, examples)], backward=False)
    trainer.delete(model_id)
    return tokens, scores
