"""Where arrays live and how work is cut up. One hashable value holds it all, and compiled functions are keyed by it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tinsmith.weights.architecture import Architecture

FSDP, TP = "fsdp", "tp"
Axes = tuple[str | None, ...]
"""The mesh axis that splits each dimension of an array. Dimensions left out at the end are whole."""
Traced = Any
"""A NumPy array while the host fills it, and a JAX array inside a compiled function."""
GPU_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
"""cuBLAS has a kernel ready for every product, where XLA would generate and time many for each."""


@dataclass(frozen=True)
class Sizes:
    """Every compiled shape is made of these, so that no mix of requests calls for a new one."""

    block: int
    """Tokens that share an adapter in training, and whose logits exist at one time."""
    tile: int
    """Queries that attend together. It divides `block`."""
    row_lengths: tuple[int, ...]
    """The tokens in a packed training row, shortest first."""
    slots: int
    """The adapters in one batch."""
    page: int
    decode_sizes: tuple[int, ...]
    """The sequences in a decoding step, fewest first."""
    prefill_tiles: int
    compile_ahead: bool
    """Whether the first use of one shape also compiles its siblings."""


@dataclass(frozen=True)
class Layout:
    arch: Architecture
    mesh: Mesh
    dtype: np.dtype
    sizes: Sizes
    kernels: bool
    """Whether attention runs as Pallas kernels, or as plain XLA."""

    @property
    def platform(self) -> str:
        return str(self.mesh.devices.flat[0].platform)

    @property
    def rows(self) -> int:
        """The packed rows of a micro-batch: one for each data-parallel shard."""
        return int(self.mesh.shape[FSDP])

    @property
    def kv_heads(self) -> int:
        """Keys and values are repeated until every tensor-parallel shard has whole heads."""
        return math.lcm(self.arch.num_kv_heads, self.mesh.shape[TP])

    @property
    def vocab_size(self) -> int:
        """Padded, so that it splits evenly and stays aligned."""
        return round_up(self.arch.vocab_size, 8 * self.mesh.shape[TP])

    def sharding(self, axes: Axes = ()) -> NamedSharding:
        # XLA reports its results in this shortest form. An equal sharding spelt otherwise would compile again.
        split = [axis if axis and self.mesh.shape[axis] > 1 else None for axis in axes]
        while split and split[-1] is None:
            split.pop()
        return NamedSharding(self.mesh, PartitionSpec(*split))

    def pin(self, tree: Any, axes: Axes = ()) -> Any:
        """Inside a compiled function, fix how arrays are split. By default every device gets all of each."""
        return jax.lax.with_sharding_constraint(tree, self.sharding(axes))

    def per_shard(self, function: Callable[..., Any], inputs: tuple[Axes, ...], outputs: Axes) -> Callable[..., Any]:
        """`function` applied by each device to its own part of the arguments."""
        specs = tuple(PartitionSpec(*axes) for axes in inputs)
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=specs, out_specs=PartitionSpec(*outputs), check_vma=False
        )


class Compiled:
    """A jitted function whose first argument is the layout."""

    def __init__(self, function: Callable[..., Any], static: tuple[str, ...], donate: tuple[str, ...]) -> None:
        @functools.wraps(function)
        def precise(layout: Layout, *args: Any, **kwargs: Any) -> Any:
            # Accelerators round float32 operands to fewer bits unless told not to.
            with jax.default_matmul_precision("highest" if layout.dtype == np.float32 else "default"):
                return function(layout, *args, **kwargs)

        jit = functools.partial(jax.jit, precise, static_argnames=("layout", *static), donate_argnames=donate)
        self.jitted = jit()
        self._for_gpu = jit(compiler_options=GPU_OPTIONS)

    def __call__(self, layout: Layout, *args: Any) -> Any:
        return (self._for_gpu if layout.platform == "gpu" else self.jitted)(layout, *args)


def compiled(static: tuple[str, ...] = (), donate: tuple[str, ...] = ()) -> Callable[[Callable[..., Any]], Compiled]:
    return lambda function: Compiled(function, static, donate)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def power_of_two(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << (int(count) - 1).bit_length()
