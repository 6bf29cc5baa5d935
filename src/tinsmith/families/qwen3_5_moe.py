"""The mixtures of experts of Qwen3.5 and 3.6: the dense models' mixers, and experts of which one is shared."""

from tinsmith.families.config import Config
from tinsmith.families.experts import read_experts
from tinsmith.families.layer import LayerConfig
from tinsmith.families.qwen3_5 import NORM_OFFSET, read_mixers, read_vision

__all__ = ["CLASS_PREFIX", "NORM_OFFSET", "read_layers", "read_vision"]

CLASS_PREFIX = "Qwen3_5Moe"


def read_layers(config: Config) -> list[LayerConfig]:
    experts = read_experts(config, "moe_intermediate_size", shared_size=config["shared_expert_intermediate_size"])
    return [LayerConfig(mixer, experts) for mixer in read_mixers(config)]
