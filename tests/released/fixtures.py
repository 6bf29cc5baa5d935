"""Finding and unpacking what the first release wrote. `write_fixtures.py` says how it was written."""

import json
import shutil
import tarfile
from pathlib import Path

RELEASE = "707cda4"
DATA = Path(__file__).with_name("data")
MODEL = "tinsmith/tiny"
"""A state folder is tied to the absolute path of a base model's folder, so the fixtures use a hub name instead."""
REVISION = "0" * 40
KEYS = {"alice": "tml-example-of-alice", "bob": "tml-example-of-bob", "revoked": "tml-example-revoked"}
VARIANTS = ("qwen3", "qwen2", "llama", "llama-linear", "classifier")


def unpack(name, parent):
    with tarfile.open(DATA / f"{name}.tar.xz") as archive:
        archive.extractall(parent, filter="data")
    return parent / name


def recorded(name):
    return json.loads((DATA / f"{name}.json").read_text())


def offline_hub(model_folder, cache):
    """Put a model into a Hugging Face cache as `MODEL`. Returns the environment of a process that uses only that."""
    repository = cache / f"models--{MODEL.replace('/', '--')}"
    shutil.copytree(model_folder, repository / "snapshots" / REVISION)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(REVISION)
    return {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
