"""Text and chat templates with a real byte-level tokenizer, against transformers."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import SMOL
from tinsmith.api.openai.choices import Choice, Detokenizer
from tinsmith.errors import UserError
from tinsmith.protocol.sampling import Completion, SampleJob
from tinsmith.weights.base_model import fetch_model
from tinsmith.weights.tokenizer import Tokenizer

pytestmark = pytest.mark.slow
MESSAGES = [{"role": "user", "content": "Grüß <dich> 🙂"}, {"role": "assistant", "content": "Hi"}]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('No tools') }}{% break %}{% endif %}
    {%- generation %}{{ message | tojson(indent=1) }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt and not quiet %}Now:{% endif %}"""
TEXTS = st.text("ab é🙂語\n", max_size=20)


@pytest.fixture(scope="module")
def folder():
    return fetch_model(SMOL, weights=False)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer(folder)


def test_prompts_equal_those_of_transformers(folder, tokenizer, tmp_path):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert tokenizer.encode(tokenizer.render(MESSAGES, {}), special=False) == expected
    assert tokenizer.end_of_turn == theirs.eos_token_id

    shutil.copy(folder / "tokenizer.json", tmp_path)
    config = {"bos_token": {"content": theirs.bos_token}, "chat_template": [{"name": "default", "template": TEMPLATE}]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    ours, options = Tokenizer(tmp_path), {"chat_template": TEMPLATE, "tokenize": False, "add_generation_prompt": True}
    for quiet in (False, True):
        assert ours.render(MESSAGES, {"quiet": quiet}) == theirs.apply_chat_template(MESSAGES, quiet=quiet, **options)
    with pytest.raises(UserError, match="No tools"):
        ours.render([{"role": "tool", "content": ""}], {})


@given(
    text=TEXTS.filter(bool),
    stops=st.lists(st.text("ab é🙂", min_size=1, max_size=3), max_size=2),
    step=st.integers(1, 9),
)
def test_pieces_add_up_to_the_text_before_the_first_stop(tokenizer, text, stops, step):
    tokens = tokenizer.encode(text, special=False)
    hits = [n for n in range(1, len(tokens) + 1) if any(stop in tokenizer.decode(tokens[:n]) for stop in stops)]
    tokens = np.array(tokens[: min(hits, default=len(tokens))])
    choice = Choice(0, SampleJob(None, tokens, 1, 0, stop_strings=tuple(stops)), Detokenizer(tokenizer))
    parts = np.split(tokens, range(step, len(tokens), step))
    reasons = [None] * (len(parts) - 1) + ["stop" if hits else "length"]
    pieces = [choice.extend(Completion(part, 1.0 * part, why)) for part, why in zip(parts, reasons, strict=True)]
    full = tokenizer.decode(tokens.tolist())
    assert (
        "".join(piece.text for piece in pieces) == full[: min((full.find(s) for s in stops if s in full), default=None)]
    )
    if not hits:
        assert [token.logprob for piece in pieces for token in piece.tokens] == tokens.tolist()


def test_a_completion_goes_on_from_a_context_that_begins_within_a_character(tmp_path):
    """As in Mistral's tokenizers, each token here is a byte that the vocabulary has no word for."""
    words = tokenizers.Tokenizer(tokenizers.models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, []))
    words.decoder = tokenizers.decoders.ByteFallback()
    words.save(str(tmp_path / "tokenizer.json"))
    detokenizer = Detokenizer(Tokenizer(tmp_path), list("🙂\n".encode())[-4:])
    assert "".join(map(detokenizer.add, "\n語".encode())) == "\n語"
