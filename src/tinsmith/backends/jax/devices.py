"""Starting JAX, and fitting a layout to the model and to the devices that it finds."""

import contextlib
import importlib.util
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.extend.backend import register_backend_factory
from jax.sharding import Mesh

from tinsmith.backends.base import Ranks
from tinsmith.backends.jax.blocks import MIXERS, MLPS
from tinsmith.backends.jax.layout import EP, FSDP, TP, Layout, Sizes, power_of_two
from tinsmith.backends.network import own_address
from tinsmith.batching.packed import round_up
from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.protocol.device_share import OWN_DEVICES
from tinsmith.protocol.settings import BackendConfig, WorkerSettings
from tinsmith.weights.parameters import count_weights

CPU_SIZES = Sizes(
    block=32,
    tile=32,
    row_lengths=(128, 512),
    slots=4,
    page=16,
    decode_sizes=(8, 64),
    prefill_tiles=4,
    compile_ahead=False,
)
ACCELERATOR_SIZES = Sizes(
    block=256,
    tile=64,
    row_lengths=(1024, 8192),
    slots=8,
    page=64,
    decode_sizes=(256,),
    prefill_tiles=32,
    compile_ahead=True,
)
XLA_TILE = 256
"""A loop in plain XLA needs larger steps than a kernel to keep an accelerator busy."""
CPU_SPARE_BYTES = 3 << 30
MEBIBYTE = 1 << 20
KERNEL_HEAD_DIMS = (16, 32, 64, 128)


def choose_platform(device: str) -> None:
    """Follow `--device`. This comes before `start_jax`. Under `auto`, JAX itself warns of a GPU that it cannot use."""
    if device == "cuda" and not importlib.util.find_spec("jax_plugins"):
        raise UserError("--device is cuda, but JAX has no GPU plugin; install jax[cuda13] or jax[cuda12].")
    if device != "auto":
        jax.config.update("jax_platforms", device)


def start_jax(config: BackendConfig, ranks: Ranks) -> None:
    """Set up the compilation cache and join the other processes. This must come before any use of a device."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "tinsmith" / "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    local_devices = math.prod(_mesh_shape(config)) // ranks.size
    if local_devices > max(1, jax.config.values["jax_num_cpu_devices"]):
        jax.config.update("jax_num_cpu_devices", local_devices)
    if ranks.size > 1:
        jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
        jax.distributed.initialize(
            ranks.rendezvous,
            ranks.size,
            ranks.rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=ranks.rendezvous,
        )
        if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
            _bind_gloo(own_address(ranks.rendezvous))


def _bind_gloo(address: str) -> None:
    """Have the collectives between CPUs listen at this IP address. JAX has no public way to say so."""

    def make_client() -> Any:
        from jax._src import distributed, xla_bridge
        from jax._src.lib import _jax

        assert distributed.global_state.client
        collectives = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=address)
        return xla_bridge.make_cpu_client(collectives)

    register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def choose_layout(settings: WorkerSettings, arch: ModelDescription) -> tuple[Layout, int]:
    """The layout, and the bytes that each device has to spare beside the base model."""
    arch.require_blocks([*MIXERS, *MLPS], "jax")
    config = settings.config
    mesh = _mesh(config, arch)
    device = mesh.local_devices[0]
    if settings.devices and device.platform != "gpu":
        raise UserError(f"Its devices are {list(settings.devices)}, and JAX finds no such GPU.")
    if settings.device_shares and device.platform != "cpu":  # JAX takes most of a device's memory for itself.
        raise UserError(f"A base model on the jax backend cannot share a device with another; {OWN_DEVICES}.")
    default_dtype = "float32" if device.platform == "cpu" else "bfloat16"
    dtype = jnp.dtype(settings.dtype or default_dtype)
    expert_kernels = not config.enforce_eager and _suits_kernels(device, dtype)
    kernels = expert_kernels and all(attention.head_dim in KERNEL_HEAD_DIMS for attention in arch.attentions)
    if device.platform == "cpu":
        sizes = CPU_SIZES
        spare = CPU_SPARE_BYTES // len(mesh.local_devices)
        if jax.process_count() > 1:  # Hosts that cannot reach each other then fail the start, and not a request.
            multihost_utils.sync_global_devices("start")
    else:
        sizes = ACCELERATOR_SIZES
        if not kernels:
            sizes = replace(sizes, tile=XLA_TILE, prefill_tiles=8)
        spare = _spare_bytes(mesh, arch, dtype)
    tokens = config.max_tokens_per_micro_batch or min(sizes.row_lengths[-1], _row_tokens(mesh, arch, dtype, spare // 3))
    sequences = config.sample_max_num_sequences or sizes.decode_sizes[-1]
    sizes = replace(
        sizes,
        row_lengths=_up_to(sizes.row_lengths[:-1], round_up(tokens, sizes.block)),
        decode_sizes=_up_to(sizes.decode_sizes, sequences),
    )
    return Layout(arch, mesh, dtype, sizes, kernels, expert_kernels), spare


def out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)


@contextlib.contextmanager
def room_for(thing: str) -> Iterator[None]:
    """Around allocations that change nothing if they fail."""
    try:
        yield
    except Exception as error:
        if out_of_memory(error):
            raise UserError(f"The devices have no memory for {thing}; close one, or use a larger mesh.") from None
        raise


def _mesh_shape(config: BackendConfig) -> tuple[int, int, int]:
    return config.fully_sharded_data_parallel_size, config.expert_parallel_size, config.tensor_parallel_size


def _mesh(config: BackendConfig, arch: ModelDescription) -> Mesh:
    shape = _mesh_shape(config)
    fsdp_size, ep_size, tp_size = shape
    arch.require_expert_parallel(ep_size)
    needed = math.prod(shape)
    devices = jax.devices()
    processes = jax.process_count()
    # A process with no device in the mesh could not take part in any call.
    if needed > len(devices) or (processes > 1 and needed != len(devices)):
        noun = "processes" if processes > 1 else "process"
        raise UserError(
            f"fully_sharded_data_parallel_size {fsdp_size} x expert_parallel_size {ep_size} x tensor_parallel_size "
            f"{tp_size} needs {needed} devices, but JAX finds {len(devices)} in {processes} {noun}."
        )
    for layer in arch.layers:
        _require_divides("tensor_parallel_size", tp_size, MIXERS[type(layer.mixer)].split_counts(layer.mixer))
        _require_divides("tensor_parallel_size", tp_size, MLPS[type(layer.mlp)].split_counts(layer.mlp))
    _require_divides("fully_sharded_data_parallel_size", fsdp_size, {"hidden channels": arch.hidden_size})
    # A TPU pod's own axes, such as 4 x 4, seldom equal a layout's, such as 8 x 2.
    grid = mesh_utils.create_device_mesh(shape, devices[:needed], allow_split_physical_axes=True)
    return Mesh(grid, (FSDP, EP, TP))


def _require_divides(key: str, size: int, counts: dict[str, int]) -> None:
    for name, count in counts.items():
        if count % size:
            raise UserError(f"{key} {size} does not divide the model's {count} {name}.")


def _suits_kernels(device: jax.Device, dtype: np.dtype) -> bool:
    ampere_or_later = device.device_kind.startswith("NVIDIA") and float(device.compute_capability) >= 8
    return ampere_or_later and dtype == jnp.bfloat16


def _spare_bytes(mesh: Mesh, arch: ModelDescription, dtype: np.dtype) -> int:
    memory = mesh.local_devices[0].memory_stats() or {}
    own_mebibytes = memory.get("bytes_limit", 0) // MEBIBYTE
    if not own_mebibytes:
        raise UserError("JAX's allocator does not report its memory limit; unset XLA_PYTHON_CLIENT_ALLOCATOR.")
    # Every process must arrive at the same shapes, so all take the smallest limit.
    limit = int(multihost_utils.process_allgather(np.int32(own_mebibytes)).min()) * MEBIBYTE
    own_experts = arch.narrowed(1, mesh.shape[EP])
    weights = count_weights(own_experts) * dtype.itemsize // (mesh.shape[FSDP] * mesh.shape[TP])
    if weights > 0.9 * limit:
        keys = "fully_sharded_data_parallel_size or tensor_parallel_size"
        if arch.mixtures:
            keys = f"expert_parallel_size, {keys}"
        raise UserError(
            f"The model needs {weights / 1e9:.1f} GB on each of {mesh.size} devices, and JAX may use "
            f"{limit / 1e9:.1f} GB; raise {keys}."
        )
    return limit - weights


def _row_tokens(mesh: Mesh, arch: ModelDescription, dtype: np.dtype, budget: int) -> int:
    """The longest row, as a power of two, whose activations fit in `budget` bytes."""
    saved = sum(arch.hidden_size + MIXERS[type(layer.mixer)].saved_width(layer.mixer) for layer in arch.layers)
    # A device's experts have room for the rows of all its expert-parallel peers.
    widest_mlp = max(layer.mlp.activation_width for layer in arch.layers) * mesh.shape[EP]
    # One layer at a time is recomputed, partly in float32, and its gradients are as large again.
    recomputed = 4 * widest_mlp + 32 * arch.hidden_size
    recomputed += 4 * max((delta_net.activation_width for delta_net in arch.delta_nets), default=0)
    tokens = budget // ((saved + recomputed) * dtype.itemsize)
    return max(1, power_of_two(tokens + 1) // 2)


def _up_to(sizes: tuple[int, ...], largest: int) -> tuple[int, ...]:
    """The sizes below `largest`, and then that."""
    return (*(size for size in sizes if size < largest), largest)
