import pytest

from tests.rl.runs import small_model
from tinsmith.launch import LocalServer


@pytest.fixture(scope="session")
def small_server():
    with LocalServer(str(small_model("llama"))) as running:
        yield running
        print(running.log.read_text())


@pytest.fixture
def on_server(small_server):
    """The overrides that put a run on the shared server."""
    return f"model={small_server.base_model}", f"server.url={small_server.url}"
