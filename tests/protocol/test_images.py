"""Measuring pictures, and refusing bad ones, without a worker."""

import base64
import io
import json
import shutil
import struct
import zlib

import numpy as np
import PIL.Image
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from tests.support.images import IMAGE, join, picture
from tests.support.models import tiny_model
from tinsmith.engine.journal_format import CODEC
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.families.vision import VisionConfig
from tinsmith.protocol.images import rotary_positions
from tinsmith.protocol.settings import WorkerSettings, served_description
from tinsmith.protocol.wire import bodies, images, limits, passes, samples

FILE = picture(96, 64)


@pytest.fixture(scope="module")
def arch():
    return read_description(tiny_model("qwen3.5"))


def chunk(file=FILE, **fields):
    return {"type": "image", "format": "png", "data": base64.b64encode(file).decode(), **fields}


def read_prompt(arch, *chunks, ending=({"tokens": [3]},)):
    body = dict(sampling_session_id="s", seq_id=0, sampling_params={}, prompt={"chunks": [*chunks, *ending]})
    job, _ = samples.read_sample(bodies.parse(samples.SampleRequest, body), arch, arch.context_length)
    images.require_decodable(samples.prompt_images(job))
    return job


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + FILE[24:29]
    return FILE[:12] + header + struct.pack(">I", zlib.crc32(header)) + FILE[33:]


@given(st.integers(1, 6000), st.integers(1, 6000), st.sampled_from([(1024, 2**20), (65536, 2**24), (3136, 12845)]))
@settings(max_examples=300)
def test_a_picture_has_the_grid_that_transformers_gives_it(width, height, areas):
    assume(max(width, height) <= 200 * min(width, height))
    rows, columns = VisionConfig(0, 32, *areas, ()).grid(width, height)
    assert (32 * rows, 32 * columns) == smart_resize(height, width, 32, *areas)


def test_the_published_sections_deal_pairs_in_turn():
    assert VisionConfig(0, 32, 1, 1, (11, 11, 10)).rope_axes(32).tolist() == [0, 1, 2] * 10 + [0, 1]
    assert VisionConfig(0, 32, 1, 1, (4, 2, 1)).rope_axes(7).tolist() == [0, 1, 2, 0, 1, 0, 0]


@given(st.integers(0, 10), st.integers(0, 10))
def test_an_image_advances_the_position_by_its_longer_side(start, count):
    tokens, found = join([1], FILE, [2], picture(32, 32), [3])
    expected = [[0] * 3, *([1, 1 + row, 1 + column] for row in (0, 1) for column in (0, 1, 2))]
    expected += [[position] * 3 for position in range(4, 20)]
    assert tokens.tolist() == [1, *[IMAGE] * 6, 2, IMAGE, 3]
    assert rotary_positions(found, start, start + count).tolist() == expected[start : start + count]


BAD = {
    "at position 0 that makes 6 tokens of its 96 x 64 pixels, but has expected_tokens 7": chunk(expected_tokens=7),
    "has expected_tokens 0": chunk(expected_tokens=0),
    "cannot be decoded as PNG or JPEG": chunk(picture(8, 8, format="GIF")),
    "cannot be decoded: .*truncated": chunk(FILE[:-2000]),
    "over 33,554,432 pixels": chunk(png_that_claims(6000, 6000)),
    "pixels, which is the limit": chunk(png_that_claims(60_000, 60_000)),
    "at most 200 times": chunk(picture(201, 1)),
    "over 256 scans": chunk(picture(8, 8, format="JPEG") + images.JPEG_SCAN * 256),
    "not base64": chunk(data="é"),
    "override_dimensions": chunk(override_dimensions={"width": 1, "height": 1}),
    "a pointer to an image": {"type": "image_asset_pointer", "location": "cat.png"},
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_picture_is_refused_by_name(arch, message):
    with pytest.raises(UserError, match=f"The prompt holds .*{message}"):
        read_prompt(arch, BAD[message])


def test_a_prompt_cannot_end_in_an_image(arch):
    with pytest.raises(UserError, match="The prompt ends in an image"):
        read_prompt(arch, chunk(), ending=[{"tokens": []}])


def test_a_request_is_bounded_as_a_whole_before_any_picture_is_decoded(arch, monkeypatch):
    with pytest.raises(UserError, match="past its limit of 4,096 images or 536,870,912 pixels"):
        read_prompt(arch, *[chunk(png_that_claims(5000, 5000))] * 22)
    monkeypatch.setattr(limits, "IMAGES", 2)
    with pytest.raises(UserError, match="position 12 that takes the request past its limit of 2 images"):
        read_prompt(arch, *[chunk()] * 3)
    job = read_prompt(arch, chunk())
    monkeypatch.setattr(limits, "IMAGE_SECONDS", -1)
    for check in (lambda: join(FILE), lambda: images.require_decodable(samples.prompt_images(job))):
        with pytest.raises(UserError, match="seconds of decoding"):
            check()


@given(st.sampled_from(["PNG", "JPEG"]), st.integers(0, 800), st.binary(max_size=6), st.integers(0, 40))
def test_a_damaged_file_is_refused_or_else_decodes_to_its_size(format, place, noise, lost):
    file = picture(40, 8, format=format)
    file = file[:place] + noise + file[place + lost :]
    try:
        job = read_prompt(read_description(tiny_model("qwen3.5")), chunk(file))
    except UserError:
        return
    assert np.array(PIL.Image.open(io.BytesIO(job.images[0].content))).size


def test_json_datums_keep_their_files_through_the_journal_and_through_cutting(arch):
    def datum(length, *chunks):
        targets = {"data": [0] * length, "dtype": "int64"}
        weights = {"data": [1] * length, "dtype": "float32"}
        return {"model_input": {"chunks": chunks}, "loss_fn_inputs": {"target_tokens": targets, "weights": weights}}

    data = [datum(6, chunk()), datum(2, {"tokens": [IMAGE, 2]}), datum(7, {"tokens": [1]}, chunk(expected_tokens=6))]
    request = bodies.parse(passes.JsonPassRequest, {"forward_input": {"data": data, "loss_fn": "cross_entropy"}})
    examples = CODEC.decode(CODEC.encode(passes.read_pass(request.message(), arch).examples))
    assert [(image.start, image.content.tobytes()) for image in examples.images] == [(0, FILE), (9, FILE)]
    assert [[image.start for image in examples.datums(n, n + 1).images] for n in range(3)] == [[0], [], [1]]
    assert [(name[:7], image.start) for name, image in passes.named_images(examples)] == [
        ("Datum 0", 0),
        ("Datum 2", 1),
    ]


@pytest.mark.parametrize(
    ("variant", "flags", "reason"),
    [
        ("qwen3", {}, "this model has no vision tower"),
        ("qwen3.5-text", {}, "this model has no vision tower"),
        ("qwen3.5", dict(backend="jax"), "the jax backend takes no images"),
        ("qwen3.5", dict(backend="megatron"), "the megatron backend takes no images"),
        ("qwen3.5", dict(random_weights=True), "a model with --random-weights"),
    ],
)
def test_whatever_takes_no_images_says_why(variant, flags, reason):
    served = served_description(tiny_model(variant), WorkerSettings("model", **flags))
    with pytest.raises(UserError, match=f"The prompt holds an image, but {reason}"):
        read_prompt(served, chunk())


def test_the_image_processor_is_read_from_either_file_and_text_needs_neither(arch, tmp_path):
    shutil.copy(tiny_model("qwen3.5") / "config.json", tmp_path)
    assert "lacks preprocessor_config.json" in read_description(tmp_path).vision.reason
    processor = json.loads((tiny_model("qwen3.5") / "preprocessor_config.json").read_text())

    def vision_with(**changes):
        (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": processor | changes}))
        return read_description(tmp_path).vision

    assert vision_with() == arch.vision
    assert vision_with(max_pixels=5000).max_pixels == 5000
    assert "patch_size" in vision_with(patch_size=14).reason
    assert "do_resize" in vision_with(do_resize=False).reason
    assert "lack the key 'shortest_edge'" in vision_with(size=None).reason
