"""A delta net's causal, depthwise convolution and its SiLU, over rows that a table links to the tokens before them."""

import torch.nn.functional as F
from torch import Tensor

from tinsmith.kernels import uses_triton
from tinsmith.kernels.delta_net_common import Taps


def convolve(
    inputs: Tensor,  # [rows and any further inputs, channels]
    filters: Tensor,  # [channels, 1, conv_width]
    taps: Taps,
) -> Tensor:
    """[rows, channels], computed in float32. The fused kernel, for frozen filters, rounds it to the inputs' type.

    A tap past the end of the `inputs` reads zeros.
    """
    if uses_triton(inputs.device) and not filters.requires_grad:
        from tinsmith.kernels.convolution_triton import Convolve

        return Convolve.apply(inputs, filters, taps)
    weights = filters.squeeze(1).T.float()
    padded = F.pad(inputs, (0, 0, 0, 1))
    table = taps.table.clamp(max=len(inputs))
    terms = [padded.index_select(0, rows) * weight for rows, weight in zip(table, weights, strict=True)]
    return F.silu(sum(terms[1:], start=terms[0]))
