"""Base weights in megatron-core's distributed checkpoint format, with the keys and row order of its own GPTModel."""

import io
import json
import queue
import shutil
import struct
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.strategies import filesystem_async
from torch.distributed.checkpoint import FileSystemReader

from tinsmith.backends.megatron.names import LINEARS, checkpoint_key, fused_tensors, layer_parameter, require_supported
from tinsmith.devices.tensors import as_tensor
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.families.description import ModelDescription
from tinsmith.families.tensors import Shape, TensorSpec
from tinsmith.models.sharding import TensorShard
from tinsmith.weights.base_model import SMALL_FILES, map_weights
from tinsmith.weights.checkpoint import new_folder
from tinsmith.weights.megatron import INDEX, VERSION, is_converted
from tinsmith.weights.parameters import stored_shapes

ZIP_HEADER = struct.Struct("<26xHH")
"""What precedes a member of a zip archive. It ends with the lengths of the name and of the extra field that follow."""

ChunkPlace = tuple[str, Shape]
"""A chunk's key, and its offset in the tensor of that key."""
ByteSpan = tuple[str, int, int]
"""A file's name, a first byte and an end."""


def load_pieces(folder: Path, shard: TensorShard, pieces: Mapping[str, torch.Tensor]) -> None:
    """Fill a rank's shards of the base model, reading nothing else. A value head that it lacks is left alone.

    All ranks call it together.
    """
    shapes = stored_shapes(shard.arch)
    stored = map_weights(folder, shapes)
    wanted = {name: values for name, values in pieces.items() if name in shapes}
    if is_converted(folder):
        # Some ranks hold copies of the same key-value head, which the check would take for a mistake.
        dist_checkpointing.load(_sharded_state(shard, wanted), str(folder), validate_access_integrity=False)
    else:
        for name, values in wanted.items():
            values.copy_(as_tensor(shard.take(name, stored[name])))


def write_converted(source: Path, folder: Path) -> None:
    """Write the checkpoint from memory maps of a Hugging Face folder. It needs a process group of one rank."""
    if is_converted(source):
        raise UserError(f"{source} is a Megatron checkpoint already.")
    arch = read_description(source)
    require_supported(arch)
    if arch.quantization:
        raise UserError("A quantised model cannot be converted; the megatron backend loads its folder as it is.")
    if arch.delta_nets:
        raise UserError(
            f"A {arch.family} model cannot be converted, because its delta nets have no converted layout; "
            "the megatron backend loads its Hugging Face folder as it is."
        )
    shapes = stored_shapes(arch)
    stored = map_weights(source, shapes)
    state = _sharded_state(TensorShard(arch), {name: stored[name] for name in shapes})
    places = {name: [(chunk.key, chunk.global_offset) for chunk in chunks] for name, chunks in state.items()}
    filesystem_async._results_queue = queue.Queue()  # It would start a process for this, which only async saves need.
    with new_folder(folder):
        dist_checkpointing.save(state | {"extra": list(_extra_states(arch))}, str(folder))
        _copy_small_files(source, folder)
        spans = dict(_byte_spans(folder))
        tensors = {
            name: {"dtype": stored[name].dtype.name, "shape": shape, "bytes": [spans[place] for place in places[name]]}
            for name, shape in shapes.items()
        }
        sizes = {path.name: path.stat().st_size for path in folder.glob("*.distcp")}
        (folder / INDEX).write_text(json.dumps({"version": VERSION, "sizes": sizes, "tensors": tensors}))


def _sharded_state(shard: TensorShard, shards: Mapping[str, Any]) -> dict[str, list[ShardedTensor]]:
    """A rank's shards of Hugging Face tensors, as the chunks that megatron-core saves and loads."""
    fused = fused_tensors(shard.arch)
    state = {}
    for name, values in shards.items():
        tensor = shard.arch.tensors[name]
        state[name] = list(_chunks(shard, tensor, fused[tensor.parameter], values))
    return state


def _chunks(shard: TensorShard, tensor: TensorSpec, fused: list[TensorSpec], values: Any) -> Iterator[ShardedTensor]:
    """Where the `values` of a shard lie in the checkpoint's tensor, which holds all of `fused` for all layers.

    That tensor's rows come in groups, and each group has some rows of each of the `fused` tensors in turn.
    """
    groups = _count_groups(shard.arch, tensor)
    heights = [each.shape[0] // groups for each in fused]
    position = fused.index(tensor)
    height = heights[position]

    starts = [0] * len(tensor.shape)
    for axis, part in enumerate(shard.region(tensor.name)):
        starts[axis] = part.start or 0
    first_row, *first_column = starts
    global_shape = (groups * sum(heights), *tensor.shape[1:])
    if tensor.layer is not None:
        global_shape = (shard.arch.num_layers, *global_shape)

    for row in range(0, len(values), height):
        group, row_in_group = divmod(first_row + row, height)
        offset = (group * sum(heights) + sum(heights[:position]) + row_in_group, *first_column)
        # Sliced before it becomes a tensor, a memory map is saved without a copy.
        data = as_tensor(values[row : row + height])
        if tensor.layer is not None:
            offset = (tensor.layer, *offset)
            data = data[None]
        yield ShardedTensor(
            checkpoint_key(tensor),
            data,
            data.dtype,
            local_shape=tuple(data.shape),
            global_shape=global_shape,
            global_offset=offset,
            axis_fragmentations=None,
        )


def _count_groups(arch: ModelDescription, tensor: TensorSpec) -> int:
    """megatron-core keeps each key-value head together with its queries. Other fused tensors are simply stacked."""
    if tensor.layer is not None and layer_parameter(tensor).startswith(LINEARS["qkv"]):
        return arch.attentions[tensor.layer].num_kv_heads
    return 1


def _extra_states(arch: ModelDescription) -> Iterator[ShardedObject]:
    """Empty, but a stock GPTModel asks for them."""
    for linear in LINEARS.values():
        for layer in range(arch.num_layers):
            yield ShardedObject(f"decoder.layers.{linear}._extra_state", None, (arch.num_layers,), (layer,))


def _copy_small_files(source: Path, folder: Path) -> None:
    """The model's configuration and tokenizer."""
    for pattern in SMALL_FILES:
        for path in source.glob(pattern):
            if not path.name.endswith(".index.json") and not (folder / path.name).exists():
                shutil.copyfile(path, folder / path.name)


def _byte_spans(folder: Path) -> Iterator[tuple[ChunkPlace, ByteSpan]]:
    """Where each chunk's numbers lie. `torch.save` writes a chunk as a zip archive that holds them uncompressed."""
    for chunk, stored in FileSystemReader(folder).read_metadata().storage_data.items():
        if chunk.offset is None:  # It is no tensor.
            continue
        with (folder / stored.relative_path).open("rb") as file:
            file.seek(stored.offset)
            archive = file.read(stored.length)
        members = zipfile.ZipFile(io.BytesIO(archive)).infolist()
        member = next(info for info in members if "/data/" in info.filename)
        name_length, extra_length = ZIP_HEADER.unpack_from(archive, member.header_offset)
        start = stored.offset + member.header_offset + ZIP_HEADER.size + name_length + extra_length
        yield (chunk.fqn, tuple(chunk.offset)), (stored.relative_path, start, start + member.file_size)
