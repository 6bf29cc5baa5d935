"""One script under each supported version of the SDK."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from tinker import types

from tests.api.helpers import close, logprobs, text, trained
from tests.support.packages import installed
from tinsmith.launch import connect

pytestmark = pytest.mark.slow
EXTRAS = {"0.43.0": set(), "0.38.0": {"loaded in place"}, "0.25.0": {"loaded in place", "archive"}}
EXTRAS["0.22.7"] = EXTRAS["0.25.0"]
ONE_SAMPLE = """
import sys
sys.modules["torch"] = None  # The SDK starts sooner without it.
import tinker
sampler = tinker.ServiceClient().create_sampling_client(base_model=sys.argv[1])
sampler.sample(tinker.ModelInput.from_ints([5]), 1, tinker.SamplingParams(max_tokens=1)).result()
"""


@pytest.mark.parametrize("version", EXTRAS)
def test_train_sample_save_and_resume(guarded, version):
    env = {
        "PYTHONPATH": str(installed("tinker", version)),
        "TINKER_BASE_URL": guarded.url,
        "TINKER_API_KEY": guarded.alice,
    }
    script = [sys.executable, "-P", str(Path(__file__).with_name("any_sdk_script.py")), guarded.base_model]
    seen = json.loads(subprocess.check_output(script, env=os.environ | env))
    assert seen.keys() == {"version", "trained", "scored", "sampled", "resumed"} | EXTRAS[version]
    assert seen["version"] == version

    trainer = trained(connect(guarded.url, guarded.alice), guarded)
    for name in seen.keys() & {"trained", "scored", "resumed", "loaded in place"}:
        close(seen[name], logprobs(trainer))
    sampler, params = trainer.save_weights_and_get_sampling_client().result(), {"max_tokens": 3, "temperature": 0}
    assert (
        seen["sampled"]
        == sampler.sample(text(), 1, types.SamplingParams(**params, stop=[])).result().sequences[0].tokens
    )
    if "archive" in seen:
        assert seen["archive"] == ["adapter_config.json", "adapter_model.safetensors"]


def test_an_sdk_that_is_too_old_is_told_to_upgrade(guarded):
    env = {
        "PYTHONPATH": str(installed("tinker", "0.18.0")),
        "TINKER_BASE_URL": guarded.url,
        "TINKER_API_KEY": guarded.alice,
    }
    script = [sys.executable, "-P", "-c", ONE_SAMPLE, guarded.base_model]
    done = subprocess.run(script, env=os.environ | env, capture_output=True, text=True)
    assert f"Upgrade to {min(EXTRAS)} or later" in done.stderr
