"""What a model is: each family turns its Hugging Face `config.json` into one `ModelDescription`. No torch, no JAX.

A family is a module of this package that is named after its `model_type`, and has:

- `CLASS_PREFIX`, with which the names of its classes in transformers begin, such as "Llama";
- `read_layers(config)`, which returns a `LayerConfig` for each layer.

It may also have `NORM_OFFSET`, which its RMS norms add to their weights, and `DEFAULTS`, the values that transformers
gives the keys which a config leaves out.
A family with a vision tower has `read_vision(folder)`, which returns a `VisionConfig`.
"""

import importlib
import pkgutil
from functools import cache
from pathlib import Path
from typing import Protocol

from tinsmith.errors import UserError
from tinsmith.families.blocks import AttentionConfig
from tinsmith.families.config import Config, decoder_config, read_end_tokens, read_json
from tinsmith.families.description import NO_TOWER, ModelDescription
from tinsmith.families.layer import LayerConfig
from tinsmith.families.quantization import read_quantization
from tinsmith.families.vision import NoVision, VisionConfig

HEADS = ("ForCausalLM", "ForConditionalGeneration", "ForSequenceClassification", "TextForSequenceClassification")
"""How the name of a supported class in transformers ends."""


class Family(Protocol):
    """A family's module."""

    CLASS_PREFIX: str

    def read_layers(self, config: Config) -> list[LayerConfig]: ...


@cache
def all_families() -> dict[str, Family]:
    """Every family, by its `model_type`."""
    families: dict[str, Family] = {}
    for entry in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{entry.name}")
        if hasattr(module, "CLASS_PREFIX"):
            families[entry.name] = module
    return families


def read_description(folder: Path) -> ModelDescription:
    """Read a model's `config.json`, and refuse by name whatever Tinsmith would not compute exactly."""
    config = decoder_config(read_json(folder / "config.json"))
    model_type = config.get("model_type", "unknown")
    class_name = _read_class_name(model_type, config)
    _refuse_variants(class_name, config)
    try:
        family = all_families()[model_type]
        config = getattr(family, "DEFAULTS", {}) | config
        layers = tuple(family.read_layers(config))
        reaches = [layer.mixer.rope.reach for layer in layers if isinstance(layer.mixer, AttentionConfig)]
        return ModelDescription(
            family=model_type,
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            layers=layers,
            norm_eps=config.get("rms_norm_eps", 1e-6),
            context_length=max(config["max_position_embeddings"], *reaches),
            tied_embeddings=bool(config.get("tie_word_embeddings")),
            end_tokens=read_end_tokens(folder, config),
            classifier=class_name.endswith("ForSequenceClassification"),
            norm_offset=getattr(family, "NORM_OFFSET", 0.0),
            vision=_read_vision(family, folder),
            quantization=read_quantization(class_name, config),
        )
    except KeyError as key:
        raise UserError(f"{folder / 'config.json'} lacks the key {key}.") from None


def _read_vision(family: Family, folder: Path) -> VisionConfig | NoVision:
    """Whatever is wrong with a model's settings for images stands only in the way of images."""
    if not hasattr(family, "read_vision"):
        return NO_TOWER
    try:
        return family.read_vision(folder)
    except UserError as error:
        return NoVision(str(error).removesuffix("."))
    except KeyError as key:
        return NoVision(f"this model's settings for images lack the key {key}")


def _read_class_name(model_type: str, config: Config) -> str:
    prefixes = {name: family.CLASS_PREFIX for name, family in all_families().items()}
    prefix = prefixes.get(model_type, model_type)
    class_name = (config.get("architectures") or [f"{prefix}ForCausalLM"])[0]
    if model_type not in prefixes or class_name not in [prefix + head for head in HEADS]:
        supported = ", ".join(dict.fromkeys(prefixes.values()))
        raise UserError(f"The architecture {class_name} is not supported; Tinsmith runs {supported}.")
    return class_name


def _refuse_variants(class_name: str, config: Config) -> None:
    is_classifier = class_name.endswith("ForSequenceClassification")
    variants = {
        f"the activation {config.get('hidden_act')}": config.get("hidden_act", "silu") not in ("silu", "swish"),
        "attention dropout": config.get("attention_dropout"),
        "more than one label": is_classifier and _count_labels(config) != 1,
    }
    for variant, present in variants.items():
        if present:
            raise UserError(f"{class_name} with {variant} is not supported.")


def _count_labels(config: Config) -> int:
    """As in transformers, `num_labels` comes before `id2label`, and a config with neither has two."""
    if config.get("num_labels") is not None:
        return config["num_labels"]
    if config.get("id2label") is not None:
        return len(config["id2label"])
    return 2
