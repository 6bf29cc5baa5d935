"""Base weights in megatron-core's distributed checkpoint format, with the keys and row order of its own GPTModel."""

import io
import json
import queue
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.strategies import filesystem_async
from torch.distributed.checkpoint import FileSystemReader

from tinsmith.devices.tensors import as_tensor
from tinsmith.errors import UserError
from tinsmith.families.tensors import EMBEDDING, UNEMBEDDING, VALUE_HEAD, Shape
from tinsmith.models.adapter import FUSED
from tinsmith.models.sharding import TensorShard
from tinsmith.weights.architecture import Architecture, read_architecture
from tinsmith.weights.base_model import SMALL_FILES, map_weights
from tinsmith.weights.checkpoint import new_folder
from tinsmith.weights.megatron import INDEX, VERSION, is_converted
from tinsmith.weights.parameters import stored_shapes

OUTER_KEYS = {
    EMBEDDING: "embedding.word_embeddings.weight",
    "model.norm.weight": "decoder.final_layernorm.weight",
    UNEMBEDDING: "output_layer.weight",
    VALUE_HEAD: "output_layer.weight",
}
LINEARS = {
    "qkv": "self_attention.linear_qkv",
    "output": "self_attention.linear_proj",
    "gate_up": "mlp.linear_fc1",
    "down": "mlp.linear_fc2",
}
LAYER_KEYS = {
    "input_layernorm": "self_attention.linear_qkv.layer_norm_",
    "post_attention_layernorm": "mlp.linear_fc1.layer_norm_",
    "self_attn.q_norm": "self_attention.q_layernorm.",
    "self_attn.k_norm": "self_attention.k_layernorm.",
    **{module: f"{LINEARS[name]}." for name, modules in FUSED.items() for module in modules},
}


def load_pieces(folder: Path, shard: TensorShard, pieces: Mapping[str, torch.Tensor]) -> None:
    """Fill a rank's pieces of the base model, reading nothing else. A value head that it lacks is left alone."""
    shapes = stored_shapes(shard.arch)
    stored = map_weights(folder, shapes)
    pieces = {name: piece for name, piece in pieces.items() if name in shapes}
    if is_converted(folder):
        state = {name: list(_sharded(shard, name, shapes[name], piece)) for name, piece in pieces.items()}
        # Some ranks hold copies of the same key-value head, which the check would take for a mistake.
        dist_checkpointing.load(state, str(folder), validate_access_integrity=False)
    else:
        for name, piece in pieces.items():
            piece.copy_(as_tensor(shard.take(name, stored[name])))


def write_converted(source: Path, folder: Path) -> None:
    """Write the checkpoint from memory maps of a Hugging Face folder. It needs a process group of one rank."""
    if is_converted(source):
        raise UserError(f"{source} is a Megatron checkpoint already.")
    arch = read_architecture(source)
    shapes, whole = stored_shapes(arch), TensorShard(arch)
    stored = map_weights(source, shapes)
    state = {name: list(_sharded(whole, name, shape, stored[name])) for name, shape in shapes.items()}
    filesystem_async._results_queue = queue.Queue()  # It would start a process for this, which only async saves need.
    with new_folder(folder):
        places = {name: [(part.key, part.global_offset) for part in parts] for name, parts in state.items()}
        dist_checkpointing.save(state | {"extra": list(_extra_states(arch))}, str(folder))
        for path in (path for pattern in SMALL_FILES for path in source.glob(pattern)):
            if not path.name.endswith(".index.json") and not (folder / path.name).exists():
                shutil.copyfile(path, folder / path.name)
        spans = dict(_byte_spans(folder))
        tensors = {
            name: {"dtype": stored[name].dtype.name, "shape": shape, "bytes": [spans[place] for place in places[name]]}
            for name, shape in shapes.items()
        }
        sizes = {path.name: path.stat().st_size for path in folder.glob("*.distcp")}
        (folder / INDEX).write_text(json.dumps({"version": VERSION, "sizes": sizes, "tensors": tensors}))


def _sharded(shard: TensorShard, name: str, shape: Shape, piece: Any) -> Iterator[ShardedTensor]:
    """Where a rank's piece of a Hugging Face tensor lies in Megatron's fused tensors, which stack all layers."""
    arch, module = shard.arch, ""
    layer: tuple[int, ...] = ()
    if name in OUTER_KEYS:
        key = OUTER_KEYS[name]
    else:
        _, _, index, *path, kind = name.split(".")
        layer, module = (int(index),), ".".join(path)
        key = f"decoder.layers.{LAYER_KEYS[module]}{kind}"
    first, *columns = [*(part.start or 0 for part in shard.region(name)), 0, 0][: len(shape)]
    groups, heights, position = _stacking(arch, module, shape[0])
    for row in range(0, len(piece), heights[position]):
        group, within = divmod(first + row, heights[position])
        # Sliced before it becomes a tensor, a memory map is saved without a copy.
        data = as_tensor(piece[row : row + heights[position]])[(None,) * len(layer)]
        yield ShardedTensor(
            key,
            data,
            data.dtype,
            local_shape=tuple(data.shape),
            global_shape=(*(arch.num_layers for _ in layer), groups * sum(heights), *shape[1:]),
            global_offset=(*layer, group * sum(heights) + sum(heights[:position]) + within, *columns),
            axis_fragmentations=None,
        )


def _stacking(arch: Architecture, module: str, rows: int) -> tuple[int, list[int], int]:
    """A fused tensor's count of groups, the rows that each of its modules has in a group, and this module's place."""
    if module in FUSED["qkv"]:
        queries = arch.num_heads // arch.num_kv_heads * arch.head_dim
        return arch.num_kv_heads, [queries, arch.head_dim, arch.head_dim], FUSED["qkv"].index(module)
    return (1, [rows, rows], FUSED["gate_up"].index(module)) if module in FUSED["gate_up"] else (1, [rows], 0)


def _extra_states(arch: Architecture) -> Iterator[ShardedObject]:
    """Empty, but a stock GPTModel asks for them."""
    for linear in LINEARS.values():
        for layer in range(arch.num_layers):
            yield ShardedObject(f"decoder.layers.{linear}._extra_state", None, (arch.num_layers,), (layer,))


def _byte_spans(folder: Path) -> Iterator[tuple[tuple[str, Shape], tuple[str, int, int]]]:
    """Each chunk is what `torch.save` writes: a zip archive, with the numbers in one uncompressed member."""
    for chunk, place in FileSystemReader(folder).read_metadata().storage_data.items():
        if chunk.offset is not None:
            with (folder / place.relative_path).open("rb") as file:
                file.seek(place.offset)
                archive = file.read(place.length)
            member = next(info for info in zipfile.ZipFile(io.BytesIO(archive)).infolist() if "/data/" in info.filename)
            header = archive[member.header_offset : member.header_offset + 30]
            start = place.offset + member.header_offset + 30 + sum(memoryview(header[26:]).cast("H"))
            yield (chunk.fqn, tuple(chunk.offset)), (place.relative_path, start, start + member.file_size)
