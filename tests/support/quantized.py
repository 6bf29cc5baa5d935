"""Tiny quantised models, each beside a plain one with the same weights.

The published formats are written and unpacked by transformers' own code, under its own names.
"""

import json
import re
import shutil
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.quantizers.quantizers_utils import should_convert_module

from tests.support.expert_files import file_tensors, in_form
from tests.support.models import tiny_model
from tinsmith.families import read_description
from tinsmith.weights.base_model import map_weights
from tinsmith.weights.merge import write_model
from tinsmith.weights.parameters import stored_shapes
from tinsmith.weights.published import published_config, published_tensors
from tinsmith.weights.quantized import rounded

WIDE = dict(hidden_size=256, intermediate_size=384, head_dim=64, num_hidden_layers=2, initializer_range=0.05)
"""Several blocks of 128 by 128 in each direction, which two tensor-parallel ranks cut in the middle."""
NOT_IN_FP8 = [
    "lm_head",
    "embed_tokens",
    "model.visual",
    "mlp.gate",
    "shared_expert_gate",
    "in_proj_a",
    "in_proj_b",
    "conv1d",
    "model.layers.1.self_attn.k_proj",  # It is fused with two that are converted.
    "model.language_model.layers.1.linear_attn.in_proj_qkv",
    r"model.*\.3\.mlp.experts",
]
NOT_IN_MXFP4 = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def published(name, folder):
    """The quantised model's folder, and the plain one's."""
    match name:
        case "mxfp4":
            return in_mxfp4(tiny_model("gpt-oss"), folder)
        case "fp8-qwen3":
            return in_fp8(tiny_model("qwen3", **WIDE), folder, (128, 128))
        case "fp8-qwen3.5":
            return in_fp8(tiny_model("qwen3.5"), folder, (32, 16), torch.bfloat16)
        case "fp8-separate":
            return in_fp8(in_form("qwen3.5-moe", "separate", folder / "source"), folder, (4, 8), torch.bfloat16)
        case "fp8-fused":  # The gate's rows end within a block.
            return in_fp8(in_form("qwen3-moe", "fused", folder / "source"), folder, (16, 8))


def in_fp8(source, folder, block, scale_dtype=torch.float32, skipped=NOT_IN_FP8):
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))
    packed = file_tensors(source)
    plain = dict(packed)
    for name, tensor in list(packed.items()):
        if tensor.ndim > 1 and should_convert_module(name.removesuffix(".weight"), skipped):
            made = Fp8Quantize(quantizer).convert({name: tensor})
            scales = made[f"{name}_scale_inv"].to(scale_dtype)
            packed |= {name: made[name], f"{name}_scale_inv": scales}
            plain[name] = Fp8Dequantize(quantizer)._dequantize_one(made[name], scales, torch.float32)
    settings = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=block)
    settings["modules_to_not_convert"] = skipped
    return write(source, folder / "packed", packed, settings), write(source, folder / "plain", plain)


def in_mxfp4(source, folder):
    packed = file_tensors(source)
    plain = dict(packed)
    generator = torch.Generator().manual_seed(0)
    for name in sorted(name for name in plain if re.search(r"experts\.\w+_proj$", name)):
        experts, inputs, outputs = packed.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(120, 124, groups, dtype=torch.uint8, generator=generator)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    settings = dict(quant_method="mxfp4", modules_to_not_convert=NOT_IN_MXFP4)
    return write(source, folder / "packed", packed, settings), write(source, folder / "plain", plain)


def write(source, folder, tensors, quantization_config=None):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if quantization_config:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))
    return folder


def rounded_copy(source, quantize, folder):
    """A plain model with the weights that `--quantize` gives. They are rounded in NumPy, and a worker's in torch."""
    arch = read_description(source).quantized(quantize)
    stored = map_weights(source, stored_shapes(arch))
    tensors = ((name, rounded(arch, name, tensor).astype("float32")) for name, tensor in stored.items())
    config = published_config(source, arch, "logits", "float32", arch.tied_embeddings)
    write_model(folder, source, config, published_tensors(source, arch, tensors))
    return folder
