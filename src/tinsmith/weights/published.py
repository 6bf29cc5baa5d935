"""From the tensor table to a model as it is published: sections joined, experts unstacked, the tower added."""

from pathlib import Path
from typing import Any

import numpy as np

from tinsmith.families import all_families
from tinsmith.families.config import Config, read_json
from tinsmith.families.description import ModelDescription
from tinsmith.weights.base_model import has_separate_experts, map_beside_decoder, nested_name
from tinsmith.weights.experts import unstack_experts
from tinsmith.weights.shards import Tensors

SUB_CONFIGS = ("text_config", "vision_config")


def has_tower(base: Path) -> bool:
    return isinstance(read_json(base / "config.json").get("text_config"), dict)


def published_tensors(base: Path, arch: ModelDescription, tensors: Tensors) -> Tensors:
    """The decoder's `tensors` under the names of the base model's files, and then what those hold beside it."""
    joined = unstack_experts(arch, _join_sections(arch, tensors), has_separate_experts(base))
    if not has_tower(base):
        yield from joined
        return
    for name, tensor in joined:
        yield nested_name(name), tensor
    for name, tensor in map_beside_decoder(base).items():
        yield name, np.asarray(tensor)


def published_config(base: Path, arch: ModelDescription, head: str, dtype: str, tied: bool) -> Config:
    """The base model's `config.json`, for a model with this head, type and output layer."""
    config = read_json(base / "config.json")
    of_decoder: dict[str, Any] = {"tie_word_embeddings": tied}
    if head == "value" and not arch.classifier:
        prefix = all_families()[arch.family].CLASS_PREFIX
        if arch.family.endswith("_text"):
            prefix += "Text"
        config["architectures"] = [f"{prefix}ForSequenceClassification"]
        of_decoder |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        config.pop("num_labels", None)
    sub_configs = [config[key] for key in SUB_CONFIGS if isinstance(config.get(key), dict)]
    for each in (config, *sub_configs):
        each.pop("torch_dtype", None)
        each.pop("quantization_config", None)
        each["dtype"] = dtype
    if has_tower(base):
        config["text_config"] |= of_decoder
    return config | of_decoder


def _join_sections(arch: ModelDescription, tensors: Tensors) -> Tensors:
    waiting: dict[str, np.ndarray] = {}
    for name, tensor in tensors:
        whole = arch.tensors[name].section_of
        if whole is None:
            yield name, tensor
            continue
        waiting[name] = tensor
        names = [section.name for section in arch.sections[whole]]
        if all(each in waiting for each in names):
            yield whole, np.concatenate([waiting.pop(each) for each in names])
