"""Where a backend's trainer and sampler, which are built apart, are put together. Every `build` ends here."""

from collections.abc import Callable
from typing import Protocol

from tinsmith.backends.base import Backend, Trainer
from tinsmith.families.description import ModelDescription
from tinsmith.protocol.commands import Capabilities
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.samplers.base import NoSampler, Sampler


class Builder(Protocol):
    """A backend on one rank, once it has loaded the base model and planned its memory."""

    arch: ModelDescription
    device_name: str
    """In words, such as "1 x NVIDIA H100, bfloat16"."""

    def build_sampler(self) -> tuple[Sampler, int]:
        """The built-in sampler, and the longest prompt plus reply that it holds."""

    def build_trainer(self, release_memory: Callable[[], None]) -> tuple[Trainer, int]:
        """The trainer, and how many tokens a pass should have.

        `release_memory` makes the sampler give up its KV cache. It is all that a trainer knows of the sampler.
        """


def uses_builtin_sampler(arch: ModelDescription, settings: WorkerSettings) -> bool:
    """A classifier cannot be sampled from, and a remote sampler takes the built-in one's place."""
    return not arch.classifier and not settings.remote_sampler


def assemble(builder: Builder, settings: WorkerSettings, shares_prefixes: bool = False) -> Backend:
    """The sampler is built first, so that the trainer warms up in the memory that is left beside it."""
    sampler: Sampler = NoSampler()
    max_sample_tokens = builder.arch.context_length
    if uses_builtin_sampler(builder.arch, settings):
        sampler, max_sample_tokens = builder.build_sampler()
    trainer, tokens_per_pass = builder.build_trainer(sampler.sleep)
    capabilities = Capabilities(
        builder.device_name,
        tokens_per_pass,
        max_sample_tokens,
        full_fine_tuning=True,
        value_heads=True,
        shares_prefixes=shares_prefixes,
    )
    return Backend(trainer, sampler, capabilities)
