"""Images in the built-in sampler, with pages and prefill chunks so small that they cut every picture."""

import dataclasses
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch

from tests.contract.images import NO_IMAGE_TOKEN
from tests.support.images import END, IMAGE, START, VisionReference, join, picture, words
from tests.support.models import tiny_model
from tests.support.sampling import LIMITS, finish
from tinsmith.devices import device
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.models import tower as tower_module
from tinsmith.models.loading import load_decoder
from tinsmith.models.tower import VisionTower
from tinsmith.protocol.sampling import PromptScoring, SampleJob
from tinsmith.samplers.builtin.pages import prefix_keys
from tinsmith.samplers.builtin.runner import Limits
from tinsmith.samplers.builtin.scheduler import Scheduler
from tinsmith.samplers.builtin.torch_runner import TorchRunner
from tinsmith.weights.base_model import map_tower_weights

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def reference():
    return VisionReference(tiny_model("qwen3.5"))


def new_tower(folder):
    return VisionTower(folder, read_description(folder).vision, CPU, torch.float32)


def new_sampler(**limits):
    folder = tiny_model("qwen3.5")
    decoder = load_decoder(folder, read_description(folder), CPU, torch.float32)
    limits = Limits(**LIMITS | dict(states=40, prefill_tokens=7) | limits)
    return Scheduler(TorchRunner(decoder, limits, 8, tower=new_tower(folder)), folder)


def job(*parts, max_tokens=6, **options):
    prompt, images = join(*parts)
    return SampleJob(None, prompt, max_tokens, 0, images=images, **options)


def about(file, **options):
    return job([*words(2), START], file, [END, *words(9)], **options)


@pytest.mark.parametrize("overlap", [False, True])
def test_cut_pictures_beside_text_match_the_reference_after_preemption_and_sleep(reference, overlap, monkeypatch):
    monkeypatch.setattr(tower_module, "CACHE_BYTES", 1)
    sampler = new_sampler(pages=19, overlap=overlap)
    long = dict(max_tokens=20, steering=NO_IMAGE_TOKEN)
    jobs = [
        about(picture(160, 96), num_samples=3, **long),
        job(words(11), **long),
        job(picture(64, 128), [END, START], picture(96, 96), [END], scoring=PromptScoring(), **long),
    ]
    preempted = []

    def between(step):
        if step == 26:
            preempted.append(sampler.gauges()["sequences_preempted"])
            sampler.sleep()

    for each, result in zip(jobs, finish(sampler, jobs, between), strict=True):
        reference.check(each, result)
    assert preempted[0] > 0


@pytest.mark.parametrize("size", [(32, 32), (96, 96)])
def test_only_the_same_picture_comes_from_the_cache(reference, size):
    sampler = new_sampler()
    first, other = about(picture(*size)), about(picture(*size, seed=1))
    as_text = dataclasses.replace(first, images=())
    assert IMAGE in as_text.prompt
    cached = []
    for each in (first, other, as_text, first, other):
        [result] = finish(sampler, [each])
        reference.check(each, result)
        cached.append(result.cached_tokens)
    assert cached[:3] == [0, 0, 0] and min(cached[3:]) > first.images[0].stop


def test_a_turn_goes_on_from_the_end_of_a_reply_to_a_picture(reference):
    sampler = new_sampler()
    parts = [[START], picture(96, 64), [END, 5, 6]]
    [first] = finish(sampler, [job(*parts)])
    second = job(*parts, [*first.completions[0].tokens, START], picture(64, 96), [END])
    [result] = finish(sampler, [second])
    reference.check(second, result)
    assert result.cached_tokens == 10 + 5


def test_a_key_has_the_whole_hash_of_each_image_that_has_begun():
    tokens, (image,) = join([1, 2], picture(32, 32), [3])
    twin = dataclasses.replace(image, sha256=image.sha256[:-1] + ("1" if image.sha256[-1] == "0" else "0"))
    keys = [list(prefix_keys(0, tokens, range(1, 5), images)) for images in ([image], [twin], [])]
    assert [len(set(alike)) for alike in zip(*keys, strict=True)] == [1, 1, 3, 3]
    assert list(prefix_keys(0, tokens, [4], [image])) == keys[0][-1:]


def test_pictures_of_every_mode_and_of_odd_sizes_match_the_reference(reference):
    files = [picture(*size) for size in [(1, 1), (3, 3), (3, 70), (70, 3), (1, 200), (200, 1), (4, 4)]]
    files += [picture(40, 70, mode=mode) for mode in ("1", "L", "LA", "P", "RGBA")]
    files += [picture(40, 70, format="JPEG", mode=mode) for mode in ("L", "CMYK")]
    each = job(*(part for file in files for part in (file, [END])), scoring=PromptScoring(), max_tokens=1)
    reference.check(each, *finish(new_sampler(prefill_tokens=200), [each]))


@pytest.mark.parametrize(
    ("lost", "message"), [("model.visual.", "lack its vision tower"), ("merger.norm.bias", "tensor merger.norm.bias")]
)
def test_a_tower_with_missing_tensors_is_refused_by_name(tmp_path, lost, message):
    folder = shutil.copytree(tiny_model("qwen3.5"), tmp_path / "model")
    for file in folder.glob("*.safetensors"):
        tensors = {name: np.array(tensor) for name, tensor in safetensors.numpy.load_file(file).items()}
        file.unlink()
        safetensors.numpy.save_file({name: tensor for name, tensor in tensors.items() if lost not in name}, file)
    with pytest.raises(UserError, match=message):
        new_tower(folder).prepare(about(picture(32, 32)).images)


def test_the_tower_does_not_take_the_memory_of_a_sleeping_cache(monkeypatch):
    sampler = new_sampler()
    finish(sampler, [job(words(3), max_tokens=1)])
    runner = sampler._runner
    cache_bytes = sum(each.nbytes for each in (runner._cache.allocate(), *runner._states.allocate()))
    tower_bytes = sum(4 * each.size for each in map_tower_weights(tiny_model("qwen3.5")).values())
    needed = tower_bytes + tower_module.CACHE_BYTES
    sampler.sleep()
    monkeypatch.setattr(device, "free_bytes", lambda _: needed + cache_bytes - 1)
    with pytest.raises(UserError, match="The vision tower would take"):
        sampler.check(about(picture(32, 32)))

    finish(sampler, [job(words(3), max_tokens=1)])
    monkeypatch.setattr(device, "free_bytes", lambda _: needed)
    sampler.check(about(picture(32, 32)))


def test_an_image_that_was_measured_under_other_settings_is_refused():
    (image,) = about(picture(64, 64)).images
    with pytest.raises(UserError, match="image processor has changed"):
        new_tower(tiny_model("qwen3.5")).prepare([dataclasses.replace(image, rows=1)])
