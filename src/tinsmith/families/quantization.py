"""How a model's frozen weights are quantised: as it is published, or as `--quantize` asks.

In every format a weight is a short *code*, which picks one of a few *levels*, times the *scale* of its block.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from tinsmith.errors import UserError
from tinsmith.families.config import Config
from tinsmith.families.tensors import TensorSpec

Format = Literal["fp8", "nf4", "mxfp4"]
QuantizeFlag = Literal["fp8", "nf4"]
BLOCKS: dict[Format, tuple[int, int]] = {"fp8": (128, 128), "nf4": (1, 64), "mxfp4": (1, 32)}
"""The rows and columns that share a scale. A published FP8 model may name others."""
LARGEST_GROUP = 128
FP8_SETTINGS = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "scale_fmt": "float",
    "expert_dtype": "fp8",
    "modules_to_convert": None,
}
"""The keys of a `quantization_config` of which only this one value is read."""
MXFP4_FAMILY = "gpt_oss"


@dataclass(frozen=True)
class Quantization:
    """The format of a model's packed weights, and which weights those are."""

    format: Format
    block: tuple[int, int]
    published: bool = False
    """Whether the model's config says so. Otherwise the weights are rounded while they are loaded."""
    not_converted: tuple[str, ...] = ()
    """The config's patterns for the modules that are left as they were."""

    @property
    def codes_per_byte(self) -> int:
        return 1 if self.format == "fp8" else 2

    @property
    def scale_bytes(self) -> int:
        """MXFP4's scales are exponents of one byte, and the others are float32."""
        return 1 if self.format == "mxfp4" else 4

    def group_size(self, inputs: int) -> int:
        """How many of a row's weights share a scale on a device that holds `inputs` of them.

        It divides both a block's width and the row's, so a block that tensor parallelism cuts only repeats its scale.
        """
        return math.gcd(self.block[1], inputs, LARGEST_GROUP)

    def row_bytes(self, inputs: int) -> tuple[int, int]:
        """What one row's codes and its scales take on a device."""
        return inputs // self.codes_per_byte, inputs // self.group_size(inputs) * self.scale_bytes

    def select(self, tensors: Iterable[TensorSpec]) -> frozenset[str]:
        """The names of those that are kept packed. Tensors that are fused into one product all are, or none is."""
        candidates = [tensor for tensor in tensors if tensor.layer is not None and tensor.lora_group]
        plain_parameters = {tensor.parameter for tensor in candidates if not self._converts(tensor)}
        return frozenset(tensor.name for tensor in candidates if tensor.parameter not in plain_parameters)

    def _converts(self, tensor: TensorSpec) -> bool:
        if self.format == "mxfp4" and not tensor.by_expert:
            return False
        module = (tensor.section_of or tensor.name).removesuffix(".weight")
        names = [module]
        if tensor.by_expert:
            experts, _, projection = module.rpartition(".")
            names = [experts, f"{experts}.0.{projection}"]
        names += [name.replace("model.", "model.language_model.", 1) for name in names]
        return not any(name.endswith(self.not_converted) or self._skipped_start.match(name) for name in names)

    @cached_property
    def _skipped_start(self) -> re.Pattern[str]:
        """As in transformers, a pattern is a name's end, or a regular expression for its start up to a dot."""
        return re.compile(rf"(?:{'|'.join(self.not_converted)})(?:(?<=\.)|(?=\.|$))")


def read_quantization(class_name: str, config: Config) -> Quantization | None:
    """What a config says of its weights. Any method but block-FP8 and gpt-oss's MXFP4 is refused by name."""
    settings = config.get("quantization_config")
    if not settings:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method == "mxfp4" and config["model_type"] == MXFP4_FAMILY:
        return Quantization("mxfp4", BLOCKS["mxfp4"], True, _read_patterns(settings))
    if method == "fp8" and config["model_type"] != MXFP4_FAMILY:
        return Quantization("fp8", _read_fp8_block(settings), True, _read_patterns(settings))
    raise UserError(
        f"{class_name} with weights quantised by {method or 'an unnamed method'} is not supported. Tinsmith reads "
        "gpt-oss in MXFP4 and other families in block-FP8; or serve the unquantised model with --quantize."
    )


def _read_fp8_block(settings: dict[str, Any]) -> tuple[int, int]:
    for key, only in FP8_SETTINGS.items():
        if (settings.get(key) or only) != only:
            raise UserError(f"FP8 weights whose {key} is {settings[key]} are not supported.")
    block = settings.get("weight_block_size", BLOCKS["fp8"])
    if not isinstance(block, list | tuple) or [type(size) for size in block] != [int, int] or min(block) < 1:
        raise UserError(f"FP8 weights must have a weight_block_size of two positive integers, not {block}.")
    return block[0], block[1]


def _read_patterns(settings: dict[str, Any]) -> tuple[str, ...]:
    patterns = settings.get("modules_to_not_convert") or settings.get("ignored_layers") or []
    if not isinstance(patterns, list) or not all(isinstance(pattern, str) for pattern in patterns):
        raise UserError("modules_to_not_convert must be a list of names.")
    try:
        re.compile(f"(?:{'|'.join(patterns)})")
    except re.error as error:
        raise UserError(f"modules_to_not_convert holds a malformed pattern: {error}.") from None
    return tuple(patterns)
