"""The codecs against the SDK's own, and against damaged input."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from tinker import types
from tinker.proto.request_conv import forward_backward_request_to_proto
from tinker.proto.response_conv import deserialize_forward_backward_output

from tests.protocol.decoding import ARCH, decode, seeds
from tinsmith.errors import UserError
from tinsmith.protocol.wire import bodies, fields, limits, messages, passes, results, samples, tensors

SEEDS = list(seeds())


def encoded(data, loss="cross_entropy"):
    request = types.ForwardBackwardRequest(types.ForwardBackwardInput(data, loss), "model", 1)
    return forward_backward_request_to_proto(request).SerializeToString()


def as_sparse(array):
    rows, columns = array.nonzero()
    offsets = np.searchsorted(rows, range(len(array) + 1)).tolist()
    pattern = {"sparse_crow_indices": offsets, "sparse_col_indices": columns.tolist()}
    return types.TensorData(data=array[rows, columns], dtype=array.dtype.name, shape=list(array.shape), **pattern)


def plain(length=2, **inputs):
    inputs = {"target_tokens": np.ones(length, np.int64), "weights": np.ones(length, np.float32)} | inputs
    return types.Datum(types.ModelInput.from_ints([1] * length), inputs)


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 3), st.booleans()), min_size=1, max_size=6), st.integers(0))
def test_what_the_sdk_sends_is_packed_and_comes_back_in_its_shapes(layouts, seed):
    random, data, sent = np.random.default_rng(seed), [], []
    for length, width, sparse in layouts:
        shape = (length, width) if width else (length,)
        tokens, targets = random.integers(50, size=length), random.integers(3, size=shape)
        weights = (random.normal(size=shape) * targets).astype(np.float32)
        wrap = as_sparse if sparse and width else types.TensorData.from_numpy
        chunks = [types.EncodedTextChunk(tokens=part.tolist()) for part in np.array_split(tokens, 2)]
        data.append(
            types.Datum(types.ModelInput(chunks=chunks), {"target_tokens": wrap(targets), "weights": wrap(weights)})
        )
        sent.append((tokens, targets, weights))
    checked = passes.read_pass(bodies.parse_pass(encoded(data)), ARCH)
    examples = checked.examples
    scores = examples.targets + examples.inputs["weights"]
    reply = results.write_pass(scores, examples.lengths, checked.widths, examples.loss, {"loss:sum": 0.0})
    output = deserialize_forward_backward_output(reply)
    assert output.metrics == {"loss:sum": 0.0}
    assert examples.tokens.tolist() == [token for tokens, _, _ in sent for token in tokens]
    assert np.count_nonzero(examples.inputs["weights"]) == sum(np.count_nonzero(weights) for _, _, weights in sent)
    for (_, targets, weights), returned in zip(sent, output.loss_fn_outputs, strict=True):
        np.testing.assert_array_equal(
            returned["logprobs"].to_numpy(), (targets + weights).astype(np.float32), strict=True
        )


@pytest.mark.parametrize(("datum", "position"), [(0, 2), (1, 0), (2, 3)])
def test_a_number_that_is_not_finite_is_named_with_its_datum_and_position(datum, position):
    weights = [np.ones((length, 2), np.float32) for length in (3, 1, 4)]
    weights[datum][position, 1] = np.inf
    data = [plain(len(own), target_tokens=np.ones(own.shape, np.int64), weights=own) for own in weights]
    with pytest.raises(UserError, match=rf"^Datum {datum}: weights has inf at position {position}; every value must"):
        passes.read_pass(bodies.parse_pass(encoded(data)), ARCH)


def test_nan_stands_for_old_values_that_are_left_out_and_is_refused_where_a_client_sends_it():
    ones = np.ones(2, np.float32)
    data = [plain(returns=ones), plain(returns=ones, values=ones)]
    examples = passes.read_pass(bodies.parse_pass(encoded(data, "value")), ARCH).examples
    np.testing.assert_array_equal(examples.inputs["values"][:, 0], [np.nan, np.nan, 1, 1])
    data.append(plain(returns=ones, values=ones * np.nan))
    with pytest.raises(UserError, match=r"^Datum 2: values has nan at position 0"):
        passes.read_pass(bodies.parse_pass(encoded(data, "value")), ARCH)


def test_the_seeds_are_valid():
    assert all(map(decode, SEEDS))


@settings(max_examples=500)
@given(
    st.sampled_from(SEEDS),
    st.lists(st.tuples(st.integers(1, 999), st.integers(0, 2), st.binary(max_size=2)), max_size=3),
)
def test_damaged_bodies_are_refused_or_yield_valid_work(body, edits):
    for start, removed, inserted in edits:
        start = 1 + start % len(body)
        body = body[:start] + inserted + body[start + removed :]
    decode(body)  # It asserts what must hold, and lets any error but a UserError through.


@given(st.binary(min_size=1, max_size=300), st.integers(1, 300))
def test_only_a_whole_zstd_frame_is_taken(content, cut):
    frame = zstandard.compress(content)
    assert bodies.decompress(frame, 300) == content
    with pytest.raises(UserError):
        bodies.decompress(frame[:-cut], 300)
    with pytest.raises(UserError):
        bodies.decompress(frame + frame, 600)


@pytest.mark.parametrize(
    ("shape", "offsets", "columns", "message"),
    [
        ([2, 2**30], [0, 1, 2], [0, 0], f"may have {limits.FREE_CELLS // 2}"),
        ([2, 3], [0, 2, 2], [1, 1], "twice"),
        ([2, 3], [0, 3, 2], [0, 1], "row offsets"),
        ([2, 3], [0, 1, 2], [0, -1], "column index"),
        ([2], [0, 1, 2], [0, 0], "two dimensions"),
    ],
)
def test_bad_sparse_tensors_are_named(shape, offsets, columns, message):
    request = bodies.parse_pass(encoded([plain()]))
    pattern = tensors.SparsePattern(1, np.array(offsets), np.array(columns))
    tensor = next(entry.tensor for entry in request.data[0].inputs if entry.name == "weights")
    tensor.CopyFrom(tensors.write_tensor(np.ones(2), pattern))
    tensor.shape[:] = shape
    with pytest.raises(UserError, match=f"^Datum 0: weights .*{message}"):
        passes.read_pass(request, ARCH)


def test_a_target_that_would_wrap_around_in_int32_is_refused():
    with pytest.raises(UserError, match=f"the token {2**32 + 1} at position 0"):
        passes.read_pass(bodies.parse_pass(encoded([plain(target_tokens=np.full(2, 2**32 + 1))])), ARCH)


def wide(length, width, filled_rows):
    """Sparse top-k targets, as the SDK sends them when only the last rows are trained on."""
    weights = np.zeros((length, width), np.float32)
    weights[length - filled_rows :] = 1
    return plain(length, target_tokens=as_sparse(weights.astype(np.int64)), weights=as_sparse(weights))


def test_padding_stays_in_proportion_to_what_was_sent():
    uneven = [wide(1, 8192, 1), *[plain(1)] * 2047]
    with pytest.raises(UserError, match=r"Datum 0: target_tokens has 8192 columns, but .* may have \d{3,4}\."):
        passes.read_pass(bodies.parse_pass(encoded(uneven)), ARCH)
    distillation = passes.read_pass(bodies.parse_pass(encoded([wide(64, 128, 1)] * 200)), ARCH)
    assert distillation.examples.targets.size == 200 * 64 * 128 > limits.FREE_CELLS


def test_one_full_row_of_sparse_prompt_targets_does_not_pad_all_the_others():
    targets = {"data": [1] * 20_000, "dtype": "int64", "shape": [999, 20_000]}
    targets |= {"sparse_crow_indices": [0] + [20_000] * 999, "sparse_col_indices": list(range(20_000))}
    with pytest.raises(UserError, match="may have 2626"):
        samples._read_targets(bodies.parse(fields.TensorData, targets), 999, limits.CELLS, 50)


def test_too_many_chunks_are_refused_in_both_encodings():
    chunks = [{}] * (limits.CHUNKS + 1)
    with pytest.raises(UserError, match="at most 16384 items"):
        bodies.parse(fields.ModelInput, json.dumps({"chunks": chunks}).encode())
    with pytest.raises(UserError, match="16,385 chunks"):
        passes.read_pass(messages.PassRequest(loss_fn="ppo", data=[{"chunks": chunks}]), ARCH)


def test_a_samples_whole_result_is_bounded():
    arch = replace(ARCH, vocab_size=2000)
    body = {"sampling_session_id": "s", "seq_id": 0, "prompt": {"chunks": [{"tokens": [1] * 8192}]}}
    body |= {"sampling_params": {"max_tokens": 8192}, "topk_sample_logprobs": 1024, "topk_prompt_logprobs": 1024}
    samples.read_sample(bodies.parse(samples.SampleRequest, body), arch, 2**14)
    with pytest.raises(UserError, match="within 16,777,216, and come to 16,785,408"):
        samples.read_sample(bodies.parse(samples.SampleRequest, body | {"prompt_alt_tokens_k": 1}), arch, 2**14)


def test_too_many_datums_are_refused():
    with pytest.raises(UserError, match=f"{limits.DATUMS:,} datums"):
        passes.read_pass(messages.PassRequest(loss_fn="ppo", data=[{}] * (limits.DATUMS + 1)), ARCH)


def test_an_unknown_option_is_refused_unless_it_is_off():
    assert bodies.parse(samples.SamplingParams, b'{"min_p": 0, "top_k": 2}').top_k == 2
    with pytest.raises(UserError, match="min_p"):
        bodies.parse(samples.SamplingParams, b'{"min_p": 0.1}')


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"clip_low_threshold": 0.2, "clip_high_threshold": 0.28}, "0.2 and 0.28 .* 0.8 and 1.2"),
        ({"clip_low_threshold": 1.1}, "1.1 and 1.2"),
        ({"dual_clip": 0.5}, "dual_clip"),
        ({"dual_clip": -3}, "dual_clip"),
    ],
)
def test_clipping_that_would_silence_an_unchanged_policy_is_refused(config, message):
    named = [{"name": name, "number": number} for name, number in config.items()]
    with pytest.raises(UserError, match=message):
        passes.read_pass(messages.PassRequest(loss_fn="ppo_kl", config=named, data=[{}]), ARCH)


@pytest.mark.parametrize(
    ("stop", "message"),
    [(["a", ""], r"stop\.1: .* 1 character"), ([-1], r"stop\.0: .* equal to 0"), ([5] * 257, "stop: .* 256 items")],
)
def test_a_field_with_several_forms_is_faulted_in_the_form_that_was_sent(stop, message):
    with pytest.raises(UserError, match=f"^{message}"):
        bodies.parse(samples.SamplingParams, json.dumps({"stop": stop}).encode())


def test_no_python_runs_for_each_token():
    def lines_run(length):
        body, count = encoded([plain(length)]), 0

        def trace(frame, *_):
            nonlocal count
            count += "wire" in frame.f_code.co_filename
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        passes.read_pass(bodies.parse_pass(body), ARCH)
        sys.settrace(previous)
        return count

    assert 0 < lines_run(2) == lines_run(64)
