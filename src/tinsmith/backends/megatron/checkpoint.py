"""Base weights in megatron-core's distributed checkpoint format, with the keys and row order of its own GPTModel."""

import io
import json
import queue
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.strategies import filesystem_async
from torch.distributed.checkpoint import FileSystemReader

from tinsmith.backends.megatron.checkpoint_layout import FUSED_NORMS, MIXTURE_NORM, CheckpointLayout, Place
from tinsmith.backends.megatron.names import LINEARS, require_supported
from tinsmith.devices.tensors import as_tensor
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.families.description import ModelDescription
from tinsmith.families.experts import ExpertsConfig
from tinsmith.families.tensors import Shape, TensorSpec
from tinsmith.models.sharding import TensorShard
from tinsmith.weights.base_model import SMALL_FILES, has_separate_experts, map_beside_decoder, map_weights
from tinsmith.weights.checkpoint import new_folder
from tinsmith.weights.experts import StoredTensor
from tinsmith.weights.megatron import BESIDE_DECODER_FILE, INDEX, VERSION, is_converted
from tinsmith.weights.parameters import stored_shapes
from tinsmith.weights.shards import write_safetensors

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
    for_megatron = {}
    for name, values in wanted.items():
        # megatron-core would read all of a layer's experts for each rank.
        if is_converted(folder) and not shard.arch.tensors[name].by_expert:
            for_megatron[name] = values
        else:
            values.copy_(as_tensor(shard.take(name, stored[name])))
    if is_converted(folder):
        # Some ranks hold copies of the same key-value head, which the check would take for a mistake.
        dist_checkpointing.load(_sharded_state(shard, for_megatron), str(folder), validate_access_integrity=False)


def write_converted(source: Path, folder: Path) -> None:
    """Write the checkpoint from memory maps of a Hugging Face folder. It needs a process group of one rank."""
    if is_converted(source):
        raise UserError(f"{source} is a Megatron checkpoint already.")
    arch = read_description(source)
    require_supported(arch)
    if arch.quantization:
        raise UserError("A quantised model cannot be converted; the megatron backend loads its folder as it is.")
    stored = map_weights(source, stored_shapes(arch))
    filesystem_async._results_queue = queue.Queue()  # It would start a process for this, which only async saves need.
    with new_folder(folder), tempfile.TemporaryDirectory(dir=folder) as scratch:
        whole = {name: _in_one_piece(tensor, Path(scratch, name)) for name, tensor in stored.items()}
        state = _sharded_state(TensorShard(arch), whole)
        places = {name: [(chunk.key, chunk.global_offset) for chunk in chunks] for name, chunks in state.items()}
        extra = [*_extra_states(CheckpointLayout(arch)), *_mixture_norms(arch, state)]
        dist_checkpointing.save(state | {"extra": extra}, str(folder))
        _copy_small_files(source, folder)
        beside_decoder = map_beside_decoder(source)
        if beside_decoder:
            write_safetensors(folder / BESIDE_DECODER_FILE, beside_decoder)
        spans = dict(_byte_spans(folder))
        tensors = {
            name: {"dtype": tensor.dtype.name, "shape": tensor.shape, "bytes": [spans[place] for place in places[name]]}
            for name, tensor in whole.items()
        }
        files = [*folder.glob("*.distcp"), *folder.glob(BESIDE_DECODER_FILE)]
        index = {"version": VERSION, "sizes": {path.name: path.stat().st_size for path in files}, "tensors": tensors}
        (folder / INDEX).write_text(json.dumps(index | {"separate_experts": has_separate_experts(source)}))


def _in_one_piece(tensor: StoredTensor, scratch: Path) -> np.ndarray:
    """megatron-core saves all tensors at once. So one that has to be put together goes to disk, and not into memory."""
    if isinstance(tensor, np.ndarray) and tensor.flags.c_contiguous:
        return tensor
    values = np.memmap(scratch, tensor.dtype, "w+", shape=tensor.shape).view(np.ndarray)
    values[:] = tensor[:]
    return values


def _sharded_state(shard: TensorShard, shards: Mapping[str, Any]) -> dict[str, list[ShardedTensor]]:
    """A rank's shards of Hugging Face tensors, as the chunks that megatron-core saves and loads."""
    layout = CheckpointLayout(shard.arch)
    state = {}
    for name, values in shards.items():
        tensor = shard.arch.tensors[name]
        state[name] = list(_chunks(shard, tensor, layout.place(tensor), values))
    return state


def _chunks(shard: TensorShard, tensor: TensorSpec, place: Place, values: Any) -> Iterator[ShardedTensor]:
    """One for each block of rows that the `values` of a shard have. A stack of experts is one block."""
    axis = int(tensor.by_expert)
    corner = [0] * len(tensor.shape)
    for index, part in enumerate(shard.region(tensor.name)):
        corner[index] = part.start or 0
    for row in range(0, values.shape[axis], place.height):
        block, row_in_block = divmod(corner[axis] + row, place.height)
        offset = (*place.layer, *corner[:axis], place.starts[block] + row_in_block, *corner[axis + 1 :])
        # Sliced before it becomes a tensor, a memory map is saved without a copy.
        data = as_tensor(values if tensor.by_expert else values[row : row + place.height])
        if place.layer:
            data = data[None]
        yield ShardedTensor(
            place.key,
            data,
            data.dtype,
            local_shape=tuple(data.shape),
            global_shape=place.global_shape,
            global_offset=offset,
            axis_fragmentations=None,
        )


def _mixture_norms(arch: ModelDescription, state: Mapping[str, list[ShardedTensor]]) -> Iterator[ShardedTensor]:
    """The norm before each layer's experts, under its second key."""
    for index, layer in enumerate(arch.layers):
        if isinstance(layer.mlp, ExpertsConfig):
            [chunk] = state[f"model.layers.{index}.post_attention_layernorm.weight"]
            yield replace(chunk, key=chunk.key.replace(FUSED_NORMS["mlp_norm"], MIXTURE_NORM))


def _extra_states(layout: CheckpointLayout) -> Iterator[ShardedObject]:
    """Empty, but a stock GPTModel asks for one with each linear module."""
    for index, layer in enumerate(layout.arch.layers):
        prefix, offset, shape = layout.of_layer(index)
        for linear in LINEARS.values():
            if isinstance(layer.mlp, ExpertsConfig) and linear.startswith("mlp."):
                key = f"{prefix}{linear.replace('mlp.', 'mlp.experts.experts.')}._extra_state"
                count = layer.mlp.num_experts
                yield from (ShardedObject(key, None, (*shape, count), (*offset, expert)) for expert in range(count))
            else:
                yield ShardedObject(f"{prefix}{linear}._extra_state", None, shape or (1,), offset or (0,))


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
