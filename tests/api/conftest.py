import json

import pytest

from tests.api.helpers import TEACHER
from tests.support.models import tiny_model
from tests.support.reference import Reference
from tinsmith.api.keys import KeyFile
from tinsmith.launch import LocalServer

OTHER_FLAGS = {"proto_compress_fwdbwd": True, "sample_use_retrieve_futures": True, "fwdbwd_max_chunk_len": 1024}


@pytest.fixture(scope="session")
def guarded(tmp_path_factory):
    """A server with keys for alice and bob, whose clients compress, poll in batches and split at 1,024 datums."""
    keys = KeyFile(tmp_path_factory.mktemp("keys") / "keys.json")
    alice, bob = keys.create("alice"), keys.create("bob")
    flags = "--api-keys", str(keys.path), "--client-config", json.dumps(OTHER_FLAGS)
    with LocalServer(str(tiny_model("qwen3")), *flags) as running:
        running.keys, running.alice, running.bob = keys, alice, bob
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(scope="session")
def base():
    """The served model, in transformers."""
    return Reference(tiny_model("qwen3"))


@pytest.fixture(scope="session")
def two_bases(tmp_path_factory):
    """A server with keys, on the tiny Qwen3 and on `TEACHER`, which has a smaller vocabulary and context."""
    keys = KeyFile(tmp_path_factory.mktemp("keys") / "keys.json")
    alice = keys.create("alice")
    teacher = tiny_model("llama", vocab_size=211, max_position_embeddings=64)
    flags = "--base-model", f"{TEACHER}={teacher}", "--api-keys", str(keys.path)
    with LocalServer(str(tiny_model("qwen3")), *flags) as running:
        running.keys, running.alice = keys, alice
        running.folders = {running.base_model: tiny_model("qwen3"), TEACHER: teacher}
        yield running
        assert "Traceback" not in running.log.read_text()
