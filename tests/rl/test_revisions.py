"""A run stays on the commit of its hub model."""

import pytest

from tests.rl import runs
from tests.support.hub import NAME


@pytest.mark.long
def test_a_run_resumes_on_its_commit_after_the_branch_has_moved(hub, tmp_path):
    first = hub.push(runs.small_model("qwen3"), "dev")
    settings = (f"model={NAME}", "revision=dev", "checkpoint.export=true")
    runs.run(tmp_path, "out", *settings, "steps=1")
    hub.push(runs.small_model("qwen3", initializer_range=0.2), "dev")
    assert "Resuming after step 1" in runs.run(tmp_path, "out", *settings, "steps=2")
    assert runs.weights(runs.exported(tmp_path / "out", 2))
    assert [folder.name for folder in tmp_path.glob("hub-cache/*/snapshots/*")] == [first]
