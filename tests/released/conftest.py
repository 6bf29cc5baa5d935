import pytest

from tests.released.fixtures import offline_hub, unpack


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder for each variant, with its `model` and a LoRA `checkpoint` of it."""
    return unpack("models", tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="session")
def base_folder(models):
    return models / "qwen3" / "model"


@pytest.fixture(scope="session")
def hub_env(base_folder, tmp_path_factory):
    return offline_hub(base_folder, tmp_path_factory.mktemp("hub"))
