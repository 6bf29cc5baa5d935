"""`tinsmith merge` on the checkpoints of a running server."""

import subprocess
import sys

import numpy as np
import pytest
import tinker

from tests.contract.tools import assert_scores_close
from tests.support.reference import Reference
from tests.weights.helpers import TOKENS


@pytest.mark.slow
def test_a_tinker_path_merges_into_a_model_with_the_trained_logprobs(server, service, tmp_path):
    def merge(path, name, state_dir=server.state_dir):
        command = [sys.executable, "-m", "tinsmith", "merge", path, tmp_path / name, "--state-dir", state_dir]
        return subprocess.run(command, capture_output=True, text=True).stderr

    client = service.create_lora_training_client(server.base_model, rank=4).result()
    inputs = {"target_tokens": TOKENS[1:].tolist(), "weights": [1.0] * (len(TOKENS) - 1)}
    data = [tinker.Datum(model_input=tinker.ModelInput.from_ints(TOKENS[:-1].tolist()), loss_fn_inputs=inputs)]
    outputs = []
    for rate in (1e-2, 0.0):
        outputs.append(client.forward_backward(data, "cross_entropy").result().loss_fn_outputs[0]["logprobs"].data)
        client.optim_step(tinker.AdamParams(learning_rate=rate)).result()
    before, after = np.float32(outputs)
    assert np.abs(after - before).mean() > 0.1

    path = client.save_state("trained").result().path
    assert merge(path, "merged") == ""
    assert_scores_close(Reference(tmp_path / "merged").logprobs(TOKENS)[np.arange(len(after)), TOKENS[1:]], after)
    assert "There is no checkpoint" in merge(f"{path}-not", "other")
    assert "not a server's state folder" in merge(path, "other", tmp_path)
    assert not list(server.state_dir.glob("fetched-*"))
