"""The delta rule over packed sequences on a GPU, by the kernels of flash-linear-attention (`fla-core`)."""

import triton
from fla.modules.norm import l2norm
from fla.ops.common import chunk_delta_h, chunk_o
from fla.ops.gated_delta_rule import chunk_bwd_wy, chunk_fwd_intra, chunk_fwd_wy, chunk_gated_delta_rule
from fla.ops.utils import cumsum
from fla.utils import IS_NVIDIA_HOPPER
from torch import Tensor

from tinsmith.families.delta_net import DeltaNetConfig
from tinsmith.kernels.delta_net_common import DeltaInputs

HOPPER_SETTINGS = [
    (l2norm.l2norm_fwd_kernel, {"BT": 32}, 4, 3),
    (l2norm.l2norm_bwd_kernel, {"BT": 16}, 4, 3),
    (cumsum.chunk_local_cumsum_scalar_kernel, {}, 1, 3),
    (chunk_fwd_intra.chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk, {"BK": 64}, 1, 2),
    (chunk_fwd_intra.chunk_gated_delta_rule_fwd_kernel_inter_solve, {"BK": 64, "BV": 64}, 2, 3),
    (chunk_fwd_wy.chunk_gated_delta_rule_fwd_kernel_wy, {}, 4, 3),
    (chunk_delta_h.chunk_gated_delta_rule_fwd_kernel_h_blockdim64, {"BV": 64}, 4, 2),
    (chunk_o.chunk_fwd_kernel_o, {"BK": 64, "BV": 64}, 4, 3),
    (chunk_o.chunk_bwd_kernel_dv_local, {}, 4, 2),
    (chunk_delta_h.chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64, {"BV": 32}, 4, 2),
    (chunk_bwd_wy.chunk_gated_delta_rule_bwd_kernel_wy_dqkg, {"BK": 64, "BV": 128}, 4, 2),
]
"""Each kernel's tiles, warps and stages: the fastest of its own candidates in Qwen3.5's shape.

On other GPUs, fla tries all the candidates at the first start, which takes minutes.
"""

if IS_NVIDIA_HOPPER:
    for kernel, tiles, warps, stages in HOPPER_SETTINGS:
        autotuner = kernel if isinstance(kernel, triton.runtime.Autotuner) else kernel.fn
        autotuner.configs = [triton.Config(tiles, num_warps=warps, num_stages=stages)]


def delta_rule(
    config: DeltaNetConfig,
    mixed: Tensor,  # [tokens, channels]: the convolution's output
    inputs: DeltaInputs,
    offsets: tuple[Tensor, Tensor],  # [sequences + 1]: where each starts, on the device and on the host
    memory: Tensor | None,  # float32 [sequences, value heads, key_dim, value_dim]
) -> tuple[Tensor, Tensor | None]:
    """What each token reads. Given the `memory` that each sequence starts with, also the one that it ends with."""
    q, k, v = mixed[None].split(config.qkv_widths, dim=2)
    on_device, on_host = offsets
    output, memory = chunk_gated_delta_rule(
        q.unflatten(2, (-1, config.key_dim)),
        k.unflatten(2, (-1, config.key_dim)),
        v.unflatten(2, (-1, config.value_dim)),
        g=inputs.log_decay[None],
        beta=inputs.beta[None],
        initial_state=memory,
        output_final_state=memory is not None,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=on_device,
        cu_seqlens_cpu=on_host,
    )
    return output[0], memory
