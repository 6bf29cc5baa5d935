"""Models in the form in which they are published are trained, sampled, downloaded, merged and converted."""

import subprocess
import sys

import peft
import pytest
import torch

from tests.backends.megatron.test_convert import tensors_in
from tests.contract.tools import (
    LORA,
    Tenant,
    assert_scores_close,
    assert_tensors_close,
    check_logprobs,
    expected_pass,
    frozen_reference,
    make_job,
    trained_weights,
)
from tests.support.expert_files import file_tensors
from tests.support.images import END, START, VisionReference, picture
from tests.support.published import as_published
from tests.support.reference import load_model
from tests.support.worker import Worker
from tests.weights.helpers import assert_is_trained
from tinsmith.families import read_description
from tinsmith.protocol.commands import Sample
from tinsmith.protocol.sampling import SampleJob
from tinsmith.protocol.wire.images import ImageReader, SentImage
from tinsmith.weights.checkpoint import write_checkpoint
from tinsmith.weights.merge import merge
from tinsmith.weights.peft import export_adapter

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.filterwarnings("error:.*missing adapter keys")]
PLAIN = ["Qwen3.5-4B", "Qwen3.5-35B-A3B"]
PACKED = ["Qwen3.5-27B-FP8", "Qwen3.5-35B-A3B-FP8", "Qwen3-30B-A3B-FP8", "gpt-oss-20b"]


@pytest.fixture(scope="module", params=PLAIN + PACKED)
def folders(request, tmp_path_factory):
    """The published model, and the plain one that the reference loads."""
    return as_published(request.param, tmp_path_factory.mktemp("published"))


def test_training_and_sampling_match_transformers(folders):
    served, plain = folders
    expected = expected_pass(plain, LORA)
    with Worker(served) as worker:
        tenant = Tenant(worker, LORA)
        tenant.load(worker.checkpoint(LORA, trained_weights(plain, LORA)), "weights")
        assert_scores_close(tenant.run(expected.examples), expected.scores)
        assert_tensors_close(tenant.read("gradients"), expected.gradients)
        job = make_job(tenant.publish())
        check_logprobs(frozen_reference(plain, LORA), job, worker.call(Sample(job)))
        if worker.arch.delta_nets:
            prompt, images = ImageReader(worker.arch).join([[START], SentImage(picture(90, 60)), [END]])
            assert images[0].rows * images[0].columns >= 64
            job = SampleJob(None, prompt.astype("int32"), 1, 0, images=images)
            VisionReference(plain).check(job, worker.call(Sample(job)))


def test_a_download_loads_in_peft_and_a_merge_has_every_tensor(folders, tmp_path):
    served, plain = folders
    entries = (("weights", name, tensor) for name, tensor in trained_weights(plain, LORA).items())
    write_checkpoint(tmp_path / "checkpoint", str(served), read_description(served), LORA, 0, entries)
    export_adapter(tmp_path / "checkpoint", tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(load_model(plain), tmp_path / "adapter")
    assert_is_trained(adapted.get_base_model(), plain, LORA)

    merged = tmp_path / "merged"
    merge(tmp_path / "adapter", merged)
    assert_is_trained(load_model(merged), plain, LORA)
    before = file_tensors(plain)
    after = file_tensors(merged)
    assert after.keys() == before.keys() | {"lm_head.weight"}
    for name in before:
        if name.startswith(("mtp.", "model.visual.")):
            torch.testing.assert_close(after[name], before[name].float(), rtol=0, atol=0)
    assert read_description(merged).end_tokens == read_description(served).end_tokens


@pytest.mark.parametrize("folders", PLAIN, indirect=True)
def test_a_conversion_to_megatron_comes_back_with_every_type(folders, tmp_path):
    served, _ = folders
    subprocess.run([sys.executable, "-m", "tinsmith", "convert", served, tmp_path / "converted"], check=True)
    merge(tmp_path / "converted", tmp_path / "back")
    assert tensors_in(tmp_path / "back") == tensors_in(served)
