"""Between the decoder's fused parameters and Hugging Face's tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tinsmith.devices.tensors import as_tensor
from tinsmith.families.tensors import EMBEDDING, UNEMBEDDING, VALUE_HEAD
from tinsmith.models.adapter import FUSED
from tinsmith.models.decoder import Decoder
from tinsmith.models.sharding import Region, TensorShard
from tinsmith.models.split_decoder import make_decoder
from tinsmith.weights.architecture import Architecture
from tinsmith.weights.base_model import map_weights
from tinsmith.weights.parameters import stored_shapes

OUTER = {"embedding": EMBEDDING, "norm": "model.norm.weight", "lm_head": UNEMBEDDING, "score": VALUE_HEAD}
NORMS = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
}


def sources(parameter: str) -> list[str]:
    """The Hugging Face tensors that a parameter of the decoder stacks, from top to bottom."""
    if parameter in OUTER:
        return [OUTER[parameter]]
    _, index, *path = parameter.split(".")
    if path[-1] in NORMS:
        return [f"model.layers.{index}.{NORMS[path[-1]]}.weight"]
    return [f"model.layers.{index}.{module}.{path[-1]}" for module in FUSED[path[-2]]]


def local(tensor: Any) -> torch.Tensor:
    """This rank's rows of a parameter or gradient that FSDP has sharded, or else all of it."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def local_weights(decoder: Decoder) -> dict[str, torch.Tensor]:
    return {name: local(parameter) for name, parameter in decoder.named_parameters()}


@dataclass(frozen=True)
class Place:
    """Some `rows` of what this rank holds of a `parameter` are this `region` of a Hugging Face tensor."""

    parameter: str
    rows: slice
    region: Region


class Placement:
    """Where each Hugging Face tensor lies in a decoder's `local_weights`, or in anything shaped like them."""

    def __init__(self, decoder: Decoder) -> None:
        shard = decoder.shard
        whole, narrow = stored_shapes(shard.arch), stored_shapes(shard.local)
        places = {}
        for name, parameter in decoder.named_parameters():
            first, count = _first_local_row(parameter), len(local(parameter))
            for source in sources(name):
                rows, *columns = shard.region(source) or (slice(None),)
                start, stop, _ = rows.indices(whole[source][0])
                low, high = (min(max(row, 0), stop - start) for row in (first, first + count))
                region = (slice(start + low, start + high), *columns)
                places[source] = Place(name, slice(low - first, high - first), region)
                first -= narrow[source][0]
        self.places = {name: places[name] for name in whole}

    def view(self, values: Mapping[str, torch.Tensor], name: str) -> torch.Tensor:
        return values[self.places[name].parameter][self.places[name].rows]

    def write(self, values: Mapping[str, torch.Tensor], tensors: Iterable[tuple[str, Any]]) -> None:
        """Keep this rank's part of whole tensors. Of a memory map, no more than that is read."""
        for name, tensor in tensors:
            self.view(values, name).copy_(as_tensor(tensor[self.places[name].region]))


def _first_local_row(parameter: Any) -> int:
    mesh = getattr(parameter, "device_mesh", None)
    return mesh.get_local_rank() * -(-len(parameter) // mesh.size()) if mesh else 0


def allocate(decoder: Decoder) -> Decoder:
    """Give a new decoder weights of zero."""
    device, dtype = decoder.device, decoder.dtype
    zeros = {name: torch.zeros(meta.shape, device=device, dtype=dtype) for name, meta in decoder.named_parameters()}
    decoder.load_state_dict(zeros, assign=True)
    return decoder


def map_base(folder: Path, arch: Architecture) -> Mapping[str, np.ndarray]:
    return map_weights(folder, stored_shapes(arch))


def write_weights(decoder: Decoder, tensors: Iterable[tuple[str, Any]]) -> Decoder:
    Placement(decoder).write(local_weights(decoder), tensors)
    return decoder


def load_decoder(
    folder: Path, arch: Architecture, device: torch.device, dtype: torch.dtype, rank: int = 0, size: int = 1
) -> Decoder:
    """The frozen base model: whole, or one of `size` tensor-parallel parts."""
    decoder = make_decoder(TensorShard(arch, rank, size), device, dtype)
    return write_weights(allocate(decoder), map_base(folder, arch).items())
