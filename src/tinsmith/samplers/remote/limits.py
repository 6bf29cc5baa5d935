"""What no remote sampler takes, whatever its kind of server."""

from tinsmith.errors import UserError
from tinsmith.families.blocks import AttentionConfig, MlpConfig
from tinsmith.families.description import ModelDescription
from tinsmith.protocol.sampling import SampleJob

TESTED_BLOCKS = (AttentionConfig, MlpConfig)
"""A server may lay out the adapters of other blocks in its own way, and pass over Tinsmith's without a word."""


def require_tested_model(arch: ModelDescription, server: str) -> None:
    if arch.classifier:
        raise UserError(f"The base model is a classifier, which cannot be sampled from; leave out the {server} flags.")
    for layer in arch.layers:
        for block in layer.blocks:
            if type(block) not in TESTED_BLOCKS:
                kind = type(block).__name__.removesuffix("Config")
                raise UserError(
                    f"{server} cannot yet sample for a {arch.family} model: it has not been tested with {kind} blocks; "
                    "use the built-in sampler."
                )


def require_plain_job(job: SampleJob, server: str, max_tokens: int) -> None:
    """Refuse a job that is too long for a server, or that is steered."""
    if len(job.prompt) + job.max_tokens > max_tokens:
        raise UserError(
            f"A prompt of {len(job.prompt)} tokens plus max_tokens {job.max_tokens} exceeds the "
            f"{max_tokens} tokens that {server} can hold; shorten either."
        )
    if job.steering:  # Under it, a server's logprobs have another meaning.
        options = " or ".join(job.steering.options)
        raise UserError(f"With {server} as the sampler, Tinsmith cannot honour {options}; use the built-in sampler.")
