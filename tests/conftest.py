"""The environment of every test, tiny models, and one shared server."""

import os
import sys

os.environ.update(
    TINKER_BASE_URL="http://127.0.0.1:9",  # A client that is given no URL must never reach the vendor.
    TINKER_API_KEY="tml-local",
    TINKER_TELEMETRY="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    DO_NOT_TRACK="1",
    WANDB_MODE="disabled",
    TOKENIZERS_PARALLELISM="false",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
)

import hypothesis
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, which PEFT and others bring about.
    if sys.platform == "linux":
        from tests.support.interpreter import speed_up_interpreter, sum_products_in_order

        speed_up_interpreter()
        sum_products_in_order()

from tests.support.hub import running_hub
from tests.support.models import tiny_model
from tinsmith.imports import lasting_imports
from tinsmith.launch import LocalServer, connect

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting the tests imports every library."""
    with lasting_imports():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Nothing skips: a test that cannot run somewhere carries a marker, and is deselected by name."""
    report = yield
    if report.skipped:
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def server():
    """A server on the tiny Qwen3 with default settings, for the tests that do it no harm."""
    with LocalServer(str(tiny_model("qwen3"))) as running:
        yield running
        print(running.log.read_text())


@pytest.fixture
def service(server):
    return connect(server.url)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the Hugging Face hub, with nothing pushed yet."""
    with running_hub(tmp_path / "hub-cache", monkeypatch) as running:
        yield running
