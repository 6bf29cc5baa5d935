"""Which options a vLLM server honours. With Tinsmith's extension it honours all but steering."""

from dataclasses import dataclass

from tinsmith.errors import UserError
from tinsmith.protocol.sampling import SampleJob
from tinsmith.samplers.remote.client import ServerInfo
from tinsmith.samplers.remote.limits import require_plain_job

TEMPERATURES = (0.01, 2.0)
"""vLLM raises a lower one without a word, and refuses a higher one."""
EXTENDED = "start vLLM as python -m tinsmith_vllm, or use --sampler vllm"


def is_native(temperature: float) -> bool:
    """Whether vLLM takes this temperature without the extension."""
    lowest, highest = TEMPERATURES
    return temperature == 0 or lowest <= temperature <= highest


@dataclass(frozen=True)
class Abilities:
    """The `JobLimits` of one vLLM server."""

    models: ServerInfo
    tempered: bool
    """Its logprobs come after temperature."""
    uncut: bool
    """They come before top-k and top-p."""

    def require(self, job: SampleJob, full_weights: bool) -> None:
        require_plain_job(job, "vLLM", self.models.max_tokens)
        option = self._unsupported_option(job, full_weights)
        if option:
            raise UserError(f"This vLLM cannot honour {option}; {EXTENDED}.")

    def _unsupported_option(self, job: SampleJob, full_weights: bool) -> str | None:
        if not self.models.extended:
            if full_weights:
                return "full weights"
            if job.scoring:
                return "prompt logprobs"
            if not is_native(job.temperature):
                return f"a temperature outside {TEMPERATURES}"
        if job.temperature not in (0, 1) and not self.tempered:
            return "a temperature other than 0 or 1"
        if job.temperature > 0 and not self.uncut:
            if job.top_k:
                return "top_k"
            if job.top_p < 1:
                return "top_p"
        return None
