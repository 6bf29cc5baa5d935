"""Constants. The names of a model's modules now stand in its tensor table, `ModelDescription.tensors`."""

import codecs

from tinsmith.families.tensors import EMBEDDING, FINAL_NORM, UNEMBEDDING, VALUE_HEAD

FUSED = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "output": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
OUTER = {"embedding": EMBEDDING, "norm": FINAL_NORM, "lm_head": UNEMBEDDING, "score": VALUE_HEAD}
NORMS = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
}
BY_VOCABULARY = ("embed_tokens", "lm_head")
BY_OUTPUTS = (*BY_VOCABULARY, "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
BY_INPUTS = ("o_proj", "down_proj")
KEYS_AND_VALUES = ("k_proj", "v_proj")
HEAD_NORMS = ("q_norm", "k_norm")
MAX_SPLITS = 16
NOT_COMPARED = ("context_length", "end_tokens", "classifier")
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def sources(parameter: str) -> list[str]:
    """The Hugging Face tensors that a parameter of the torch decoder stacks, from top to bottom."""
    if parameter in OUTER:
        return [OUTER[parameter]]
    _, index, *path = parameter.split(".")
    if path[-1] in NORMS:
        return [f"model.layers.{index}.{NORMS[path[-1]]}.weight"]
    return [f"model.layers.{index}.{module}.{path[-1]}" for module in FUSED[path[-2]]]
