"""Between the decoder's fused parameters and Hugging Face's tensors."""

from pathlib import Path

import torch

from tinsmith.models.adapter import FUSED
from tinsmith.models.decoder import Decoder
from tinsmith.models.tensors import as_tensor
from tinsmith.weights.architecture import Architecture
from tinsmith.weights.base_model import map_weights
from tinsmith.weights.parameters import EMBEDDING, UNEMBEDDING, VALUE_HEAD, base_shapes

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


def load_decoder(folder: Path, arch: Architecture, device: torch.device, dtype: torch.dtype) -> Decoder:
    """The frozen base model, whole on one device."""
    stored = map_weights(folder, base_shapes(arch, "value" if arch.classifier else "logits"))
    decoder = Decoder(arch, device, dtype)
    weights = {
        name: torch.cat([as_tensor(stored[source]).to(device) for source in sources(name)]).to(dtype)
        for name, _ in decoder.named_parameters()
    }
    decoder.load_state_dict(weights, assign=True)
    return decoder
