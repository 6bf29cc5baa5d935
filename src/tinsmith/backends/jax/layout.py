"""Where arrays live and how work is cut up, and the decorator that compiles a function for that."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tinsmith.batching.packed import round_up
from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription

FSDP = "fsdp"
EP = "ep"
TP = "tp"
DATA = (FSDP, EP)
"""The mesh axes that split a training batch. Outside the experts, expert parallelism is data parallelism."""
Axes = tuple[str | tuple[str, ...] | None, ...]
"""The mesh axis or axes that split each dimension of an array. Dimensions left out at the end are whole."""
Traced = Any
"""A NumPy array while the host fills it, and a JAX array inside a compiled function."""
GPU_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
"""cuBLAS has a kernel ready for every product, where XLA would generate and time many for each."""


@dataclass(frozen=True)
class Sizes:
    """The numbers that every compiled shape is made of. They are fixed, so that no mix of requests compiles anew."""

    block: int
    """The size of a token block: tokens that share an adapter in training, and whose logits exist at one time."""
    tile: int
    """Queries that attend together. It divides `block`, so that no tile holds two tenants' tokens."""
    row_lengths: tuple[int, ...]
    """The tokens in a packed training row, shortest first."""
    slots: int
    """The adapters in one batch."""
    page: int
    """The tokens in a page of the KV cache."""
    decode_sizes: tuple[int, ...]
    """The sequences in a decoding step, fewest first."""
    prefill_tiles: int
    """The tiles in one prefill call."""
    compile_ahead: bool
    """Whether the first use of one row length also compiles the others."""


@dataclass(frozen=True)
class Layout:
    """A model on a mesh of devices: all that compiled code depends on, besides the shapes of its arguments.

    It is the static first argument of every compiled function.
    """

    arch: ModelDescription = field(hash=False)
    """Compared but not hashed: every call of a compiled function hashes the layout, and a model has many layers."""
    mesh: Mesh
    dtype: np.dtype
    sizes: Sizes
    kernels: bool
    """Whether attention runs as Pallas kernels, or as plain XLA."""
    expert_kernels: bool = False
    """The same for the experts' grouped product."""

    def __post_init__(self) -> None:
        """A mesh may be given without an axis for expert parallelism."""
        if self.mesh.axis_names == (FSDP, TP):
            object.__setattr__(self, "mesh", Mesh(self.mesh.devices[:, None], (FSDP, EP, TP)))

    @property
    def platform(self) -> str:
        return str(self.mesh.devices.flat[0].platform)

    @property
    def rows(self) -> int:
        """The packed rows of a micro-batch: one for each data-parallel shard."""
        return math.prod(self.mesh.shape[axis] for axis in DATA)

    @property
    def kv_heads(self) -> int:
        """Keys and values are repeated until every tensor-parallel shard has whole heads."""
        return self.kv_shape[0]

    @functools.cached_property
    def kv_shape(self) -> tuple[int, int]:
        """The [kv_heads, head_dim] of one token's key or value. All layers share one array of each."""
        states = [attention.state for attention in self.arch.attentions]
        shapes = {(math.lcm(state.num_kv_heads, self.mesh.shape[TP]), state.head_dim) for state in states}
        if len(shapes) > 1:
            raise UserError("The jax backend needs key-value heads of the same number and size in every layer.")
        return shapes.pop()

    @property
    def vocab_size(self) -> int:
        """Padded, so that it splits evenly and stays aligned."""
        return round_up(self.arch.vocab_size, 8 * self.mesh.shape[TP])

    def sharding(self, axes: Axes = ()) -> NamedSharding:
        # XLA reports its results in this shortest form. An equal sharding spelt otherwise would compile again.
        split: list[tuple[str, ...] | None] = []
        for axis in axes:
            names = axis if isinstance(axis, tuple) else (axis,)
            split.append(tuple(name for name in names if name and self.mesh.shape[name] > 1) or None)
        while split and split[-1] is None:
            split.pop()
        return NamedSharding(self.mesh, PartitionSpec(*split))

    def pin(self, tree: Any, axes: Axes = ()) -> Any:
        """Inside a compiled function, fix how arrays are split. By default every device gets all of each."""
        return jax.lax.with_sharding_constraint(tree, self.sharding(axes))

    def per_shard(self, function: Callable[..., Any], inputs: tuple[Any, ...], outputs: Axes) -> Callable[..., Any]:
        """`function` applied by each device to its own part of the arguments.

        Each of `inputs` is the `Axes` of all the arrays in an argument, or a named tuple with those of each.
        """
        specs = tuple(
            jax.tree.map(lambda axes: PartitionSpec(*axes), argument, is_leaf=lambda node: type(node) is tuple)
            for argument in inputs
        )
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=specs, out_specs=PartitionSpec(*outputs), check_vma=False
        )


class Compiled:
    """A jitted function whose first argument is the layout, which sets its precision and compiler options."""

    def __init__(self, function: Callable[..., Any], static: tuple[str, ...], donate: tuple[str, ...]) -> None:
        @functools.wraps(function)
        def precise(layout: Layout, *args: Any, **kwargs: Any) -> Any:
            # Accelerators round float32 operands to fewer bits unless told not to.
            precision = "highest" if layout.dtype == np.float32 else "default"
            with jax.default_matmul_precision(precision):
                return function(layout, *args, **kwargs)

        jit = functools.partial(jax.jit, precise, static_argnames=("layout", *static), donate_argnames=donate)
        self.jitted = jit()
        self._for_gpu = jit(compiler_options=GPU_OPTIONS)

    def __call__(self, layout: Layout, *args: Any) -> Any:
        if layout.platform == "gpu":
            return self._for_gpu(layout, *args)
        return self.jitted(layout, *args)


def compiled(static: tuple[str, ...] = (), donate: tuple[str, ...] = ()) -> Callable[[Callable[..., Any]], Compiled]:
    return lambda function: Compiled(function, static, donate)


def power_of_two(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << (int(count) - 1).bit_length()
