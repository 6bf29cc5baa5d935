"""From `--backend-config` to megatron-core's configuration and process groups, refusing what cannot work."""

import dataclasses
import warnings
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.tensor_parallel.random import initialize_rng_tracker
from megatron.core.transformer import TransformerConfig
from pydantic import ConfigDict, PositiveInt, TypeAdapter, ValidationError

from tinsmith.backends.megatron.dispatch import DISPATCHERS
from tinsmith.backends.megatron.names import require_supported
from tinsmith.devices.collectives import COLLECTIVE_TIMEOUT
from tinsmith.errors import UserError
from tinsmith.families.blocks import MlpConfig
from tinsmith.families.description import ModelDescription
from tinsmith.models.experts import require_aligned_experts
from tinsmith.models.sharding import require_divisible
from tinsmith.protocol.settings import BackendConfig

STAGE_SIZES = ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")
COUNTED_ENDS = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
OVERRIDABLE: dict[str, Any] = {
    **dict.fromkeys(STAGE_SIZES, PositiveInt | None),
    **dict.fromkeys(COUNTED_ENDS, bool),
    "pipeline_model_parallel_layout": str | list[list[str]],
    "microbatch_group_size_per_vp_stage": PositiveInt,
    "sequence_parallel": bool,
    "fp32_residual_connection": bool,
    "disable_bf16_reduced_precision_matmul": bool,
    "recompute_granularity": str | None,
    "recompute_method": str | None,
    "recompute_num_layers": PositiveInt | None,
    "moe_token_dispatcher_type": str,
}
"""Every other field would change the model or the loss, drop tokens, need TransformerEngine, or be ignored."""
RECOMPUTE_LAYERS = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def transformer_config(arch: ModelDescription, config: BackendConfig, dtype: torch.dtype) -> TransformerConfig:
    """megatron-core's configuration of a model in a layout. What cannot work is refused with the numbers."""
    require_supported(arch)
    require_divisible(arch, config.tensor_parallel_size, "tensor_parallel_size")
    arch.require_expert_parallel(config.expert_parallel_size)
    require_aligned_experts(arch.narrowed(config.tensor_parallel_size), dtype)
    if arch.delta_nets and config.context_parallel_size > 1:
        raise UserError(
            f"context_parallel_size is {config.context_parallel_size}, but the delta nets of a {arch.family} model "
            "need each sequence whole on one rank; use tensor_parallel_size or pipeline_parallel_size."
        )
    overrides = config.override_transformer_config
    if config.gradient_checkpointing is not None and "recompute_granularity" in overrides:
        raise UserError("Set either gradient_checkpointing or recompute_granularity, not both.")
    fields = _model_fields(arch, config, dtype) | _expert_fields(arch) | _layout_fields(config)
    _check_overrides(overrides, fields)
    if overrides.get("recompute_granularity") == "selective":
        fields["recompute_num_layers"] = None
    fields |= overrides
    if "recompute_granularity" not in overrides:
        _check_recomputation(fields)
    _check_stages(arch.num_layers, config, fields)
    _check_dispatch(config, fields)
    try:
        with warnings.catch_warnings(action="ignore"):  # Of its own defaults, and of TransformerEngine.
            # It refuses variable lengths with the all-gather dispatcher, whose rows are padded here for that reason.
            result = TransformerConfig(**fields | {"moe_token_dispatcher_type": "alltoall"})
    except (ValueError, AssertionError, KeyError) as error:
        raise UserError(f"megatron-core refuses this layout of {arch.num_layers} layers: {error}") from None
    result.moe_token_dispatcher_type = fields["moe_token_dispatcher_type"]
    needed = result.virtual_pipeline_model_parallel_size or 1
    if needed != config.virtual_pipeline_parallel_size:
        raise UserError(f"This pipeline_model_parallel_layout needs a virtual_pipeline_parallel_size of {needed}.")
    return result


def start_groups(config: TransformerConfig, device: torch.device) -> None:
    """Make megatron-core's process groups. All ranks call it together."""
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=config.tensor_model_parallel_size,
        pipeline_model_parallel_size=config.pipeline_model_parallel_size,
        virtual_pipeline_model_parallel_size=config.virtual_pipeline_model_parallel_size,
        context_parallel_size=config.context_parallel_size,
        expert_model_parallel_size=config.expert_model_parallel_size,
        distributed_timeout_minutes=COLLECTIVE_TIMEOUT.seconds // 60,
        create_gloo_process_groups=False,
    )
    if config.pipeline_model_parallel_size > 1:  # NCCL needs all of a group's ranks in its first call.
        dist.all_reduce(torch.zeros(1, device=device), group=parallel_state.get_pipeline_model_parallel_group())
    initialize_rng_tracker(inference_rng_tracker=True)  # Keeps no state: without dropout, nothing here is random.


def _model_fields(arch: ModelDescription, config: BackendConfig, dtype: torch.dtype) -> dict[str, Any]:
    """The first block of each kind stands for all. Windows and RoPE are no fields here: each layer has its own."""
    mixer = arch.attentions[0]
    dense_mlps = [layer.mlp for layer in arch.layers if isinstance(layer.mlp, MlpConfig)]
    mlp = dense_mlps[0] if dense_mlps else arch.mixtures[0]
    return dict(
        num_layers=arch.num_layers,
        hidden_size=arch.hidden_size,
        ffn_hidden_size=mlp.intermediate_size,
        num_attention_heads=mixer.num_heads,
        # With fewer key-value heads than ranks, each rank computes a copy of one.
        num_query_groups=max(mixer.num_kv_heads, config.tensor_parallel_size),
        kv_channels=mixer.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=arch.norm_eps,
        layernorm_zero_centered_gamma=bool(arch.norm_offset),
        attention_output_gate=mixer.gated,
        qk_layernorm=mixer.qk_norm,
        add_bias_linear=any(each.bias for each in dense_mlps),  # Experts add their own.
        add_qkv_bias=mixer.qkv_bias,
        gated_linear_unit=True,
        activation_func=F.silu,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        transformer_impl="local",
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        # Parameters start as host memory that is never touched, and are then pointed at the loaded weights.
        perform_initialization=False,
        use_cpu_initialization=True,
        init_model_with_meta_device=True,
        calculate_per_token_loss=True,  # The schedules would otherwise average the loss.
    )


def _expert_fields(arch: ModelDescription) -> dict[str, Any]:
    """A float32 router without an auxiliary loss. megatron-core's defaults already give experts no capacity limit."""
    if not arch.mixtures:
        return {}
    mixture = arch.mixtures[0]
    return dict(
        num_moe_experts=mixture.num_experts,
        moe_ffn_hidden_size=mixture.intermediate_size,
        moe_shared_expert_intermediate_size=mixture.shared_size or None,
        moe_shared_expert_gate=bool(mixture.shared_size),
        moe_router_topk=mixture.top_k,
        moe_router_pre_softmax=not mixture.normalized or mixture.top_k == 1,  # It insists on that for one expert.
        moe_router_dtype="fp32",
        moe_router_load_balancing_type="none",
    )


def _layout_fields(config: BackendConfig) -> dict[str, Any]:
    interleaved = config.virtual_pipeline_parallel_size > 1
    recomputation = RECOMPUTE_LAYERS | {"recompute_granularity": None}  # The trainer turns it on for single passes.
    return dict(
        tensor_model_parallel_size=config.tensor_parallel_size,
        sequence_parallel=config.tensor_parallel_size > 1,
        pipeline_model_parallel_size=config.pipeline_parallel_size,
        virtual_pipeline_model_parallel_size=config.virtual_pipeline_parallel_size if interleaved else None,
        context_parallel_size=config.context_parallel_size,
        expert_model_parallel_size=config.expert_parallel_size,
        expert_tensor_parallel_size=config.tensor_parallel_size,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",
        # Batched sends between two interleaved stages silently swap activations and gradients.
        batch_p2p_comm=not interleaved,
        overlap_p2p_comm=interleaved,
        **recomputation,
        **{key: getattr(config, key) for key in (*STAGE_SIZES, *COUNTED_ENDS)},
    )


def _check_overrides(overrides: dict[str, Any], fields: dict[str, Any]) -> None:
    """A field that cannot be changed may still be given the value that it has."""
    current = {field.name: field.default for field in dataclasses.fields(TransformerConfig)} | fields
    for key, value in overrides.items():
        if key not in current:
            raise UserError(f"override_transformer_config: megatron-core's TransformerConfig has no field {key}.")
        if key in OVERRIDABLE:
            try:
                TypeAdapter(OVERRIDABLE[key], config=ConfigDict(strict=True)).validate_python(value)
            except ValidationError as error:
                raise UserError(f"override_transformer_config key {key}: {error.errors()[0]['msg']}.") from None
        elif value != current[key]:
            raise UserError(f"override_transformer_config cannot change {key}; it can change {', '.join(OVERRIDABLE)}.")


def _check_recomputation(fields: dict[str, Any]) -> None:
    """The trainer turns it on for single passes, long after megatron-core has checked its configuration."""
    if fields["recompute_method"] not in ("uniform", "block"):
        raise UserError("override_transformer_config: recompute_method must be uniform or block.")
    if fields["recompute_num_layers"] is None:
        raise UserError("override_transformer_config: recompute_num_layers must be set to a number.")


def _check_dispatch(config: BackendConfig, fields: dict[str, Any]) -> None:
    dispatcher = fields["moe_token_dispatcher_type"]
    if dispatcher not in DISPATCHERS:
        raise UserError(f"override_transformer_config: moe_token_dispatcher_type must be {' or '.join(DISPATCHERS)}.")
    if config.expert_parallel_size == 1:
        if dispatcher != "alltoall":
            raise UserError("moe_token_dispatcher_type needs an expert_parallel_size above 1.")
    elif config.tensor_parallel_size > 1 and not fields["sequence_parallel"]:
        raise UserError("With both expert_parallel_size and tensor_parallel_size, sequence_parallel must stay on.")


def _check_stages(layers: int, config: BackendConfig, fields: dict[str, Any]) -> None:
    """megatron-core checks uneven stages itself, but an even split only once it builds the model."""
    stages = config.pipeline_parallel_size
    chunks = config.virtual_pipeline_parallel_size
    uneven = [key for key in (*STAGE_SIZES, "pipeline_model_parallel_layout") if fields.get(key)]
    counted = [key for key in COUNTED_ENDS if fields[key]]

    pipeline_keys = uneven + counted
    if chunks > 1:
        pipeline_keys.append("virtual_pipeline_parallel_size")
    if stages == 1 and pipeline_keys:
        raise UserError(f"{pipeline_keys[0]} needs a pipeline_parallel_size above 1.")

    taken = sum(fields[key] or 0 for key in STAGE_SIZES)
    if taken > layers:
        raise UserError(f"The first and last pipeline stages take {taken} layers, but the model has {layers}.")

    if not uneven and (layers + len(counted)) % (stages * chunks):
        what = f"{layers} layers"
        if counted:
            what += f", plus {len(counted)} for embedding or loss,"
        parts = f"{stages} pipeline stages"
        if chunks > 1:
            parts += f" of {chunks} chunks"
        raise UserError(
            f"The model's {what} do not divide into {parts}; change the sizes, or set {' or '.join(STAGE_SIZES)}."
        )

    group = fields.get("microbatch_group_size_per_vp_stage")
    if group and (chunks == 1 or group < stages):
        raise UserError(
            f"microbatch_group_size_per_vp_stage is {group}; it needs a virtual_pipeline_parallel_size above 1, "
            f"and must be at least the pipeline_parallel_size of {stages}."
        )
