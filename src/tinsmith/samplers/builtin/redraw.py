"""Drawing a step's steered rows again, from edited logits. It runs in plain torch, outside the step's CUDA graph."""

import torch
from torch import Tensor

from tinsmith.kernels import upload
from tinsmith.kernels.sampling import draw
from tinsmith.kernels.sampling_common import Draws, inverse_temperature
from tinsmith.samplers.builtin.runner import FORBIDDEN_LOGIT, LogitEdits


def redraw(logits: Tensor, draws: Draws, edits: LogitEdits) -> tuple[Tensor, Tensor]:
    """A token for each of the edited rows, and its logprob before the edits. The inputs hold only those rows."""
    logits = logits.float()
    tokens, _ = draw(_edited(logits, draws.temperature, edits), draws)
    peak = logits.amax(dim=1, keepdim=True)
    logprobs = ((logits - peak) * inverse_temperature(draws.temperature)[:, None]).log_softmax(dim=1)
    return tokens, logprobs.gather(1, tokens[:, None].long())[:, 0]


def _edited(logits: Tensor, temperature: Tensor, edits: LogitEdits) -> Tensor:
    device = logits.device
    logits = logits.clone()
    if len(edits.tokens):
        cells = upload(edits.owners, device).long(), upload(edits.tokens, device).long()
        divisor = upload(edits.divisor, device)
        biased = logits[cells] + upload(edits.bias, device)
        logits[cells] = torch.where(biased > 0, biased / divisor, biased * divisor) - upload(edits.penalty, device)
    if edits.allowed is not None:
        words = upload(edits.allowed, device)
        bits = words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=device) & 1
        logits.masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, FORBIDDEN_LOGIT)
    if edits.min_p.any():
        gap = upload(edits.min_p, device).log() / inverse_temperature(temperature)
        logits.masked_fill_(logits < (logits.amax(dim=1) + gap)[:, None], FORBIDDEN_LOGIT)
    return logits
