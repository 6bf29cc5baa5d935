"""Choosing the device, and saying why a GPU cannot be used."""

import os

import pytest
import torch

from tests.support.models import tiny_model
from tinsmith.devices import diagnosis
from tinsmith.devices.device import open_device
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.kernels import tiles
from tinsmith.protocol.settings import UNUSED_GPU, WorkerSettings
from tinsmith.worker.ranks.joining import this_machine


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    """A machine with a GPU, whose driver torch refuses."""

    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old\n(found version 11040).")

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(diagnosis, "DRIVER_FILES", (tmp_path,))
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", refuse)


@pytest.fixture(scope="module")
def opened():
    arch = read_description(tiny_model("qwen3"))
    return lambda device: open_device(WorkerSettings("model", device=device), arch, 0)


def test_a_gpu_that_cannot_be_used_is_named_with_the_cause(opened, old_driver, caplog):
    assert opened("cpu") == (torch.device("cpu"), torch.float32) and not caplog.text
    with pytest.raises(UserError, match=r"no GPU can be used: The NVIDIA driver .* too old \(found version 11040\)\.$"):
        opened("cuda")
    assert opened("auto")[0] == torch.device("cpu")
    assert f"{UNUSED_GPU}: The NVIDIA driver" in caplog.text


def test_a_gpu_that_is_hidden_on_purpose_gives_no_warning(opened, old_driver, caplog):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert opened("auto")[0] == torch.device("cpu") and not caplog.text


def test_nccl_registers_no_captured_buffers_under_expandable_segments(opened, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    opened("cpu")
    assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    assert os.environ["NCCL_GRAPH_REGISTER"] == "0"


def test_a_missing_c_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(UserError, match="there is no gcc or clang"):
        diagnosis.require_c_compiler()
    (tmp_path / "clang").touch(mode=0o755)
    diagnosis.require_c_compiler()


def test_a_gpu_with_too_little_shared_memory_is_refused_by_name(opened, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(diagnosis, "require_c_compiler", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla P100")
    monkeypatch.setattr(tiles, "shared_memory", lambda device: 48 << 10)
    with pytest.raises(UserError, match="need 64 KiB of shared memory, and the Tesla P100 has 48;"):
        opened("auto")
    monkeypatch.setattr(tiles, "shared_memory", lambda device: 64 << 10)
    assert opened("auto") == (torch.device("cuda", 0), torch.bfloat16)


def test_tasks_that_each_see_another_gpu_as_number_0_do_not_share_their_gpus(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text('#!/bin/sh\necho "GPU-$OWN"\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    machines = []
    for own in "aab":
        monkeypatch.setenv("OWN", own)
        machines.append(this_machine())
    assert machines[0] == machines[1] != machines[2]
