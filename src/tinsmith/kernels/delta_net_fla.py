"""The delta rule over packed sequences on a GPU, by the kernels of flash-linear-attention (`fla-core`)."""

from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor

from tinsmith.families.delta_net import DeltaNetConfig
from tinsmith.kernels.delta_net_common import DeltaInputs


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
