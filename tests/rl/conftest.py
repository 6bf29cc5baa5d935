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


@pytest.fixture(autouse=True)
def plot_only_where_marked(request, monkeypatch):
    """Rendering `curves.png` takes longer than most of these runs. Every run still lays out its panels."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, path: None)
