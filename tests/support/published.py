"""Narrow copies of published models: their config keys, files, tensor names and types, with random weights.

transformers' `save_pretrained`, which writes the other test models, differs from the publishers in each of those.
"""

import json
import re

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from tests.support.expert_files import file_tensors, fuse_experts, separate_experts
from tests.support.models import TOWER, VISION_TOKENS, VOCAB
from tests.support.quantized import in_fp8, in_mxfp4

END_OF_TEXT = 500
END_OF_TURN = 502
END_OF_CALL = 503
COMMON = dict(
    attention_dropout=0.0,
    head_dim=64,
    hidden_act="silu",
    hidden_size=128,
    initializer_range=0.05,
    num_attention_heads=6,
    num_hidden_layers=4,
    num_key_value_heads=2,
    use_cache=True,
    vocab_size=VOCAB,
)
QWEN3_5_TEXT = dict(
    COMMON,
    attention_bias=False,
    attn_output_gate=True,
    dtype="bfloat16",
    eos_token_id=END_OF_TEXT,
    full_attention_interval=4,
    layer_types=["linear_attention"] * 3 + ["full_attention"],
    linear_conv_kernel_dim=4,
    linear_key_head_dim=64,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_value_head_dim=64,
    mamba_ssm_dtype="float32",
    max_position_embeddings=262144,
    mlp_only_layers=[],
    mtp_num_hidden_layers=1,
    mtp_use_dedicated_embeddings=False,
    rms_norm_eps=1e-6,
    rope_parameters=dict(
        mrope_interleaved=True,
        mrope_section=[3, 3, 2],
        partial_rotary_factor=0.25,
        rope_theta=10_000_000,
        rope_type="default",
    ),
)
EXPERTS = dict(moe_intermediate_size=128, num_experts=4, num_experts_per_tok=2, router_aux_loss_coef=0.001)
PREPROCESSOR = dict(
    image_mean=[0.5] * 3,
    image_processor_type="Qwen2VLImageProcessorFast",
    image_std=[0.5] * 3,
    merge_size=2,
    patch_size=16,
    processor_class="Qwen3VLProcessor",
    size=dict(longest_edge=16_777_216, shortest_edge=65_536),
    temporal_patch_size=2,
)


def _qwen3_5(model_type, prefix, tied, **text):
    tower = dict(TOWER, deepstack_visual_indexes=[], hidden_act="gelu_pytorch_tanh", in_channels=3)
    patches = dict(patch_size=16, spatial_merge_size=2, temporal_patch_size=2)
    return dict(
        VISION_TOKENS,
        architectures=[f"{prefix}ForConditionalGeneration"],
        model_type=model_type,
        text_config=dict(QWEN3_5_TEXT, model_type=f"{model_type}_text", **text),
        tie_word_embeddings=tied,
        vision_config=dict(tower | patches, model_type=model_type, out_hidden_size=COMMON["hidden_size"]),
    )


CONFIGS = {
    "Qwen3.5-4B": _qwen3_5("qwen3_5", "Qwen3_5", True, intermediate_size=256, tie_word_embeddings=True),
    "Qwen3.5-27B": _qwen3_5("qwen3_5", "Qwen3_5", False, intermediate_size=256),
    "Qwen3.5-35B-A3B": _qwen3_5("qwen3_5_moe", "Qwen3_5Moe", False, shared_expert_intermediate_size=128, **EXPERTS),
    "Qwen3-30B-A3B": dict(
        COMMON | EXPERTS,
        architectures=["Qwen3MoeForCausalLM"],
        attention_bias=False,
        decoder_sparse_step=1,
        eos_token_id=END_OF_TURN,
        intermediate_size=384,
        max_position_embeddings=40960,
        max_window_layers=4,
        mlp_only_layers=[],
        model_type="qwen3_moe",
        norm_topk_prob=True,
        output_router_logits=False,
        rms_norm_eps=1e-6,
        rope_scaling=None,
        rope_theta=1e6,
        sliding_window=None,
        tie_word_embeddings=False,
        torch_dtype="bfloat16",
        use_sliding_window=False,
    ),
    "gpt-oss-20b": dict(
        COMMON,
        architectures=["GptOssForCausalLM"],
        attention_bias=True,
        eos_token_id=END_OF_TURN,
        experts_per_token=2,
        initial_context_length=4096,
        intermediate_size=128,
        layer_types=["sliding_attention", "full_attention"] * 2,
        max_position_embeddings=131072,
        model_type="gpt_oss",
        num_experts_per_tok=2,
        num_local_experts=4,
        output_router_logits=False,
        rms_norm_eps=1e-5,
        rope_scaling=dict(
            beta_fast=32.0,
            beta_slow=1.0,
            factor=32.0,
            original_max_position_embeddings=4096,
            rope_type="yarn",
            truncate=False,
        ),
        rope_theta=150000,
        sliding_window=8,
        swiglu_limit=7.0,
        tie_word_embeddings=False,
    ),
}
GENERATION_END_TOKENS = {
    "Qwen3.5-27B": [END_OF_TURN, END_OF_TEXT],
    "Qwen3.5-35B-A3B": [END_OF_TURN, END_OF_TEXT],
    "Qwen3-30B-A3B": [END_OF_TURN, END_OF_TEXT],
    "gpt-oss-20b": [END_OF_TURN, END_OF_TEXT, END_OF_CALL],
}
"""The smaller Qwen3.5 have no `generation_config.json`."""
IN_FLOAT32 = ("A_log", "linear_attn.norm.weight")
PACKED_IN_FP8 = re.compile(r"(model\.(language_model\.)?|mtp\.)layers\..*(_proj|in_proj_qkv|in_proj_z)\.weight")


def write_settings(name, folder):
    """All the files of an unquantised model but its weights."""
    files = {"config.json": CONFIGS[name], "tokenizer_config.json": {"eos_token": "<|im_end|>"}}
    if name in GENERATION_END_TOKENS:
        files["generation_config.json"] = {"eos_token_id": GENERATION_END_TOKENS[name]}
    if "vision_config" in CONFIGS[name]:
        files["preprocessor_config.json"] = PREPROCESSOR
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    tokenizer = Tokenizer(models.WordLevel({f"t{i}": i for i in range(END_OF_TEXT)}, unk_token="t1"))
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def as_published(name, folder):
    """The model's folder, and that of the same weights unpacked. A name may end in `-FP8`."""
    source = write_settings(name.removesuffix("-FP8"), folder / "source")
    tensors = _random_tensors(source, folder / "saved")
    if name == "Qwen3.5-35B-A3B":
        fuse_experts(tensors)
    elif name != "gpt-oss-20b":
        separate_experts(tensors)
    if name.startswith("Qwen3.5"):
        tensors |= _prediction_head(tensors)
    _write_shards(source, tensors)
    if name == "gpt-oss-20b":
        return in_mxfp4(source, folder)
    if not name.endswith("-FP8"):
        return source, source
    skipped = [each.removesuffix(".weight") for each in tensors if not PACKED_IN_FP8.fullmatch(each)]
    return in_fp8(source, folder, (128, 128), torch.bfloat16, skipped)


def _random_tensors(source, scratch):
    config = transformers.AutoConfig.from_pretrained(source)
    kind = getattr(transformers, config.architectures[0])
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = kind(config).float()
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or name.endswith("bias"):
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(scratch)
    return {
        name: each if name.endswith(IN_FLOAT32) else each.bfloat16() for name, each in file_tensors(scratch).items()
    }


def _prediction_head(tensors):
    """One more attention layer. Its experts are separate even where the decoder's are fused."""
    last = "model.language_model.layers.3."
    head = {name.replace(last, "mtp.layers.0."): each.clone() for name, each in tensors.items() if last in name}
    separate_experts(head)
    width = COMMON["hidden_size"]
    head["mtp.fc.weight"] = torch.ones(width, 2 * width, dtype=torch.bfloat16)
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"mtp.{norm}.weight"] = torch.ones(width, dtype=torch.bfloat16)
    return head


def _write_shards(folder, tensors):
    """Under Qwen3.5's names for them, and with a layer's tensors in both."""
    files = [f"model.safetensors-{number:05}-of-00002.safetensors" for number in (1, 2)]
    weight_map = {name: files[index % 2] for index, name in enumerate(tensors)}
    for file in files:
        save_file(
            {name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file, {"format": "pt"}
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
