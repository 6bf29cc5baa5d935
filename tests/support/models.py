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

    family, settings = VARIANTS[variant]
    settings = SIZES | settings | overrides | ({"num_labels": 1} if classifier else {})
    config = transformers.AutoConfig.for_model(family, **settings)
    kind = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = kind.from_config(config, dtype=torch.float32)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # Norms of ones and biases of zeros would hide mistakes.
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size="300KB")

    words = Tokenizer(models.WordLevel({f"t{i}": i for i in range(config.vocab_size)}, unk_token="t1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="t0")
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
