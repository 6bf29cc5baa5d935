"""Which models, settings and options an SGLang server gets right."""

from dataclasses import dataclass
from typing import Any

from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.protocol.sampling import SampleJob
from tinsmith.samplers.remote.client import ServerInfo
from tinsmith.samplers.remote.limits import require_plain_job

SERIES = "1.0."
"""How the versions begin that this dialect is written for. Others may pass over a seed or a field without a word."""
EXTENDED = "start SGLang as python -m tinsmith_sglang"
HARMFUL_SETTINGS = (
    "max_host_loras",  # It would unload adapters, which is how a restart shows.
    "speculative_algorithm",
    "enable_watermark",
    "preferred_sampling_params",
)
MIXING_LORA_BACKENDS = ("csgmv", "triton", "triton_v2")
"""The others may give a prompt the output-layer adapter of another request that is prefilled with it."""


def require_model(arch: ModelDescription) -> None:
    """Refuse what SGLang's models of these families leave out without a word."""
    if any(attention.window for attention in arch.attentions):
        raise UserError("SGLang would ignore this model's sliding window; use the built-in sampler.")
    if any(projection.bias for layer in arch.layers for projection in layer.mlp.projections):
        raise UserError("SGLang would ignore this model's mlp_bias; use the built-in sampler.")


def require_settings(settings: dict[str, Any]) -> None:
    """Refuse a server by what its /server_info says."""
    version = settings["version"]
    if not version.startswith(SERIES):
        raise UserError(f"It is SGLang {version}, and Tinsmith works with SGLang {SERIES}x.")
    for name in HARMFUL_SETTINGS:
        if settings.get(name):
            raise UserError(f"Start it without --{name.replace('_', '-')}.")
    backend = settings["lora_backend"]
    prefills_alone = settings["prefill_max_requests"] == 1 and not settings["enable_mixed_chunk"]
    if backend not in MIXING_LORA_BACKENDS and not prefills_alone:
        raise UserError(
            f"With --lora-backend {backend} it mixes up the adapters of a batch; "
            "start it with --prefill-max-requests 1, and without --enable-mixed-chunk."
        )


@dataclass(frozen=True)
class Abilities:
    """The `JobLimits` of one SGLang server."""

    info: ServerInfo
    max_prompt_tokens: int
    tempered: bool
    """Its logprobs come after temperature."""

    def require(self, job: SampleJob, full_weights: bool) -> None:
        require_plain_job(job, "SGLang", self.info.max_tokens)
        if len(job.prompt) > self.max_prompt_tokens:
            raise UserError(
                f"A prompt of {len(job.prompt)} tokens exceeds the {self.max_prompt_tokens} that SGLang takes."
            )
        if job.temperature not in (0, 1) and not self.tempered:
            raise UserError(
                "This SGLang cannot honour a temperature other than 0 or 1; "
                "start it without SGLANG_RETURN_ORIGINAL_LOGPROB."
            )
        # SGLang's top-p is a share of the whole distribution, and Tinsmith's of what top-k leaves.
        has_both_cuts = job.temperature > 0 and job.top_k > 1 and job.top_p < 1
        if has_both_cuts and not self.info.extended:
            raise UserError(f"This SGLang cannot honour top_k and top_p together; {EXTENDED}.")
