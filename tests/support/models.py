"""Tiny random Hugging Face models, written once and kept in the temporary folder. Token i is "t<i>"; 0 ends a text."""

import hashlib
import shutil
import tempfile
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 509
"""A prime, so that no split of the vocabulary is even."""
SIZES = dict(
    vocab_size=VOCAB,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=2048,
    initializer_range=0.1,
    bos_token_id=None,
    eos_token_id=0,
    pad_token_id=None,
)
LLAMA3_ROPE = dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
YARN = dict(factor=16.0, original_max_position_embeddings=128, beta_fast=8)
VARIANTS = {
    "qwen3": ("qwen3", dict(head_dim=32, tie_word_embeddings=True)),
    "qwen2": ("qwen2", dict(tie_word_embeddings=True)),
    "llama": ("llama", dict(rope_parameters=dict(rope_type="llama3", rope_theta=500.0, **LLAMA3_ROPE))),
    "llama-linear": (
        "llama",
        dict(rope_parameters=dict(rope_type="linear", rope_theta=1e4, factor=4.0), attention_bias=True, mlp_bias=True),
    ),
    "qwen3-yarn": ("qwen3", dict(head_dim=16, rope_parameters=dict(rope_type="yarn", rope_theta=500.0, **YARN))),
    "qwen2-windows": ("qwen2", dict(use_sliding_window=True, sliding_window=5, max_window_layers=1)),
    "mistral": ("mistral", dict(sliding_window=12)),
}
DELTA_NETS = dict(
    head_dim=32,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=24,
    # A sequence's first token reads nearly nothing if its query and key are nearly orthogonal, and the norm blows that
    # up. At 1e-6, changing the weights' last bit moves transformers' own third update by 8e-4, beyond the tolerance.
    rms_norm_eps=1e-2,
)
PARTIAL_ROPE = dict(rope_type="default", rope_theta=500.0, partial_rotary_factor=0.25, mrope_section=[2, 1, 1])
HYBRIDS = {
    "qwen3.5": ("qwen3_5", dict(DELTA_NETS, rope_parameters=PARTIAL_ROPE, tie_word_embeddings=True)),
    "qwen3.5-text": (
        "qwen3_5_text",
        dict(
            DELTA_NETS,
            rope_parameters=PARTIAL_ROPE | YARN | dict(rope_type="yarn"),
            layer_types=["linear_attention", "full_attention"] * 2,
            attention_bias=True,
        ),
    ),
}
"""The variants with delta nets. The first is laid out as published, with a vision tower. The second is untied."""
EXPERTS = dict(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=24)
SHARED_EXPERT = dict(DELTA_NETS, **EXPERTS, shared_expert_intermediate_size=40, rope_parameters=PARTIAL_ROPE)
GPT_OSS = dict(
    head_dim=16,
    intermediate_size=32,
    num_local_experts=8,
    num_experts_per_tok=2,
    sliding_window=8,
    swiglu_limit=1.0,  # Low enough for both clamps to act.
    rope_parameters=dict(rope_type="yarn", rope_theta=500.0, truncate=False, **YARN),
)
MIXTURES = {
    "qwen3-moe": ("qwen3_moe", dict(EXPERTS, head_dim=32, norm_topk_prob=True)),
    "qwen3-moe-mixed": ("qwen3_moe", dict(EXPERTS, mlp_only_layers=[1], tie_word_embeddings=True)),
    "qwen3.5-moe": ("qwen3_5_moe", dict(SHARED_EXPERT, tie_word_embeddings=False)),
    "qwen3.5-moe-text": (
        "qwen3_5_moe_text",
        dict(SHARED_EXPERT, layer_types=["linear_attention", "full_attention"] * 2),
    ),
    "gpt-oss": ("gpt_oss", GPT_OSS),
}
"""The variants with experts. The second has a dense layer, and does not normalise its experts' weights."""
IDLE_LAYER = 2
"""In this layer of theirs, no token chooses any of the last four experts."""
TOWER = dict(depth=2, hidden_size=32, intermediate_size=64, num_heads=2, num_position_embeddings=16)
VISION_TOKENS = dict(vision_start_token_id=505, vision_end_token_id=506, image_token_id=507, video_token_id=508)
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ {'system': 't2', 'user': 't3', 'assistant': 't4'}[message.role] }} "
    "{{ message.content }} t0 {% endfor %}{% if add_generation_prompt %}t4 {% endif %}"
)


def tiny_model(variant, *, classifier=False, **overrides):
    """The folder of a variant, in several shards. A `classifier` is a reward model; `overrides` change its config."""
    key = hashlib.sha256(Path(__file__).read_bytes() + repr((classifier, overrides)).encode()).hexdigest()[:10]
    folder = Path(tempfile.gettempdir(), "tinsmith-test-models", key, variant)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        _write(draft, variant, classifier, overrides)
        try:
            draft.rename(folder)
        except OSError:  # Another test process was first.
            shutil.rmtree(draft)
    return folder


def _write(folder, variant, classifier, overrides):
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    family, settings = (VARIANTS | HYBRIDS | MIXTURES)[variant]
    settings = SIZES | settings | overrides
    vocab_size = settings["vocab_size"]
    kind = transformers.AutoModelForCausalLM
    if family in ("qwen3_5", "qwen3_5_moe"):
        kind = transformers.AutoModelForImageTextToText
        tower = TOWER | dict(out_hidden_size=settings["hidden_size"], initializer_range=0.1)
        tied = settings["tie_word_embeddings"]
        settings = dict(text_config=settings, vision_config=tower, tie_word_embeddings=tied, **VISION_TOKENS)
        pixels = dict(shortest_edge=32 * 32, longest_edge=1024 * 1024)
        colours = dict(image_mean=[0.5] * 3, image_std=[0.5] * 3)
        transformers.Qwen2VLImageProcessorPil(patch_size=16, size=pixels, **colours).save_pretrained(folder)
    if classifier:
        kind = transformers.AutoModelForSequenceClassification
        settings["num_labels"] = 1
    config = transformers.AutoConfig.for_model(family, **settings)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = kind.from_config(config, dtype=torch.float32)
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # As made, a memory is gone within a token or two, which would hide mistakes.
                parameter.copy_(torch.linspace(-5, 0, len(parameter)))
            if name.endswith((f"{IDLE_LAYER}.mlp.gate.weight", f"{IDLE_LAYER}.mlp.router.weight")):
                parameter[2:4] = -parameter[:2]  # So two of the first four score above zero.
                parameter[4:] = 0
            if name.endswith(f"{IDLE_LAYER}.mlp.router.bias"):
                parameter[4:] = -10
            if parameter.ndim == 1 or name.endswith("bias"):  # Norms of ones and biases of zeros would hide mistakes.
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size="300KB")

    words = Tokenizer(models.WordLevel({f"t{i}": i for i in range(vocab_size)}, unk_token="t1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="t0")
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
