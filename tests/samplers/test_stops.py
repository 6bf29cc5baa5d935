"""Stop strings against decoding the whole reply after each token, for both common kinds of tokenizer."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from tinsmith.samplers.builtin.stops import StopStrings, Vocabulary

PARTS = ["a", "b", "ab", " ", " a", "\n", "é", "語", "🙂", "<end>"]


def byte_level():
    """Its last merge joins a letter to the first byte of the next character."""
    merges = [("a", "b"), ("Ġ", "a"), ("b", "è")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return tokenizer


def sentence_piece():
    tokens = ["a", "b", "▁", "ab", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    numbers = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(numbers, [("a", "b"), ("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.fixture(scope="module", params=[byte_level, sentence_piece])
def vocabulary(request, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("tokenizer"), request.param()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return Vocabulary(folder)


def assert_stops_in_time(vocabulary, tokens, stop):
    watcher = StopStrings(vocabulary, [stop])
    for count, token in enumerate(tokens, 1):
        expected = stop in vocabulary.text(tokens[:count])
        assert watcher.ends_with(token) == expected
        if expected:
            break


@given(
    parts=st.lists(st.sampled_from(PARTS), min_size=12, max_size=30), start=st.integers(0, 11), size=st.integers(1, 4)
)
def test_a_stop_is_seen_at_the_first_token_whose_text_holds_it(vocabulary, parts, start, size):
    text = "".join(parts)
    assert_stops_in_time(vocabulary, vocabulary.tokenizer.encode(text).ids, text[start : start + size])


@pytest.mark.parametrize("text", ["語語語語\n", "é🙂🙂🙂\n", "語語語語語é\n"])
def test_a_stop_is_seen_after_a_long_run_of_byte_tokens(vocabulary, text):
    for stop in ("\n", text[-2:]):
        assert_stops_in_time(vocabulary, vocabulary.tokenizer.encode(text).ids, stop)


def test_ids_without_text_do_not_hide_a_stop(vocabulary):
    a, b = map(vocabulary.tokenizer.token_to_id, "ab")
    assert_stops_in_time(vocabulary, [a, *[9999] * 10, b], "ab")
