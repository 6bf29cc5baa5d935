"""What can be tested of the extension without vLLM."""

import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tinsmith.samplers.vllm.extension.tinsmith_vllm import _replaced, main


class Sampler(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.generators = {0: "generator"}

    @staticmethod
    def gather_logprobs():
        return "vLLM's"


@pytest.mark.parametrize("name", ["generators", "gather_logprobs"])
def test_a_replaced_attribute_or_method_is_put_back_after_an_error(name):
    sampler = Sampler()
    before = dict(vars(sampler))
    with pytest.raises(KeyError), _replaced(sampler, name, "ours"):
        assert getattr(sampler, name) == "ours"
        raise KeyError
    assert vars(sampler) == before
    assert sampler.gather_logprobs() == "vLLM's"


def start_with(version):
    """Runs the extension's `main` on a stand-in for that version of vLLM. Returns whether it started the server."""
    entry = mock.Mock()
    numbers = tuple(map(int, version.split(".")))
    modules = {
        "vllm.version": SimpleNamespace(__version__=version, __version_tuple__=numbers),
        "vllm.entrypoints.launchers.api_server.entry": entry,
        "vllm.platforms": mock.Mock(),
    }
    with mock.patch.dict(sys.modules, modules), mock.patch.dict(os.environ), mock.patch.object(sys, "argv", ["vllm"]):
        main()
    return entry.main.called


def test_a_vllm_without_the_v1_runner_is_refused_with_the_version_that_works():
    assert start_with("0.32.0")
    for version in ("0.35.0", "1.0.0"):
        with pytest.raises(SystemExit, match=rf"error: vLLM {version} no longer .* works with vLLM 0\.32"):
            start_with(version)
