"""How base models divide a GPU, worked through on numbers with a stand-in for the card."""

import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import assume, given
from hypothesis import strategies as st

from benchmarks.make_model import SHAPES
from tinsmith.backends.memory import plan_memory
from tinsmith.devices import device as devices
from tinsmith.engine import EngineSettings
from tinsmith.engine.supervisor.device_plan import share_devices, weight_bytes
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.protocol.device_share import GIB, LEAST_WORKING_BYTES, PROCESS_BYTES, DeviceShare
from tinsmith.protocol.settings import BackendConfig, RemoteSamplerSettings, WorkerSettings
from tinsmith.samplers.builtin.sizing import room_for_states
from tinsmith.worker.process import hide_other_devices

H100_BYTES = 81_079 << 20


@pytest.fixture(scope="module")
def archs(tmp_path_factory):
    """Of a student and its teacher."""
    found = []
    for shape in ("qwen3.5-4b", "qwen3.5-9b"):
        family, sizes = SHAPES[shape]
        folder = tmp_path_factory.mktemp("config")
        transformers.AutoConfig.for_model(family, **sizes).save_pretrained(folder)
        found.append(read_description(folder))
    return found


def base(memory_share=1, backend="fsdp", devices=(), **layout):
    worker = WorkerSettings("model", backend, BackendConfig(**layout), devices=devices)
    return EngineSettings(worker, Path(), memory_share=memory_share)


class Card:
    """What torch says of a GPU. `others` are the bytes that other processes hold, and `own` those of this one."""

    def __init__(self, monkeypatch, total):
        self.total, self.others, self.own, self.allowed = total, 0, 0, total
        answers = dict(
            is_available=lambda: True,
            device_count=lambda: 1,
            set_device=lambda _: None,
            empty_cache=lambda: None,
            mem_get_info=lambda _: (total - self.others - self.own, total),
            memory_reserved=lambda _: self.own,
            set_per_process_memory_fraction=lambda fraction, _: setattr(self, "allowed", fraction * total),
        )
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(devices.diagnosis, "require_c_compiler", lambda: None)

    def start(self, settings, arch):
        """The plan that a worker makes once its weights are loaded."""
        device, dtype = devices.open_device(settings, arch, local_rank=0)
        self.own = weight_bytes(settings, arch)
        return plan_memory(arch, device, dtype)


@pytest.fixture(autouse=True)
def own_process(monkeypatch):
    monkeypatch.setattr(devices, "_shares", {})
    with mock.patch.dict(os.environ):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        yield


def workers(bases, archs):
    shares = share_devices(bases, archs)
    return [replace(one.worker, device_shares=share) for one, share in zip(bases, shares, strict=True)]


def test_a_student_and_its_teacher_fit_an_h100_with_no_flag(archs, monkeypatch):
    card = Card(monkeypatch, H100_BYTES)
    settings = workers([base(), base()], archs)
    assert [round(weight_bytes(one, arch) / 2e9) for one, arch in zip(settings, archs, strict=True)] == [4, 9]
    plans, limits = [], []
    for one, arch in zip(settings, archs, strict=True):
        plans.append(card.start(one, arch))
        limits.append(round(card.allowed))
    assert sum(limits) + 2 * PROCESS_BYTES == pytest.approx(H100_BYTES, abs=10)

    for one, arch, plan, limit in zip(settings, archs, plans, limits, strict=True):
        logits = 2 * plan.logit_rows * arch.vocab_size * 2
        planned = plan.activation_tokens * plan.token_bytes + plan.cache_bytes + plan.adapter_bytes + logits
        assert 20 * GIB < planned < limit - weight_bytes(one, arch)
        assert plan.cache_bytes > 7 * GIB and plan.micro_batch_tokens > 1024
        assert room_for_states(arch, 2, 512, plan.cache_bytes, pending_updates=True).max_sequences >= 32

    card.others = limits[1] + 2 * PROCESS_BYTES  # The student starts again, beside a teacher that is full.
    assert card.start(settings[0], archs[0]) == plans[0]


def test_a_card_that_is_too_small_is_refused_with_the_numbers(archs, monkeypatch):
    card = Card(monkeypatch, 30 * GIB)
    student, _ = workers([base(), base()], archs)
    with pytest.raises(UserError, match=r"GPU of 30\.0 GiB, on which the weights of 2 base models take 24\.5 GiB"):
        card.start(student, archs[0])
    assert not card.own


def test_a_base_model_alone_on_its_card_is_not_limited(archs, monkeypatch):
    card = Card(monkeypatch, H100_BYTES)
    assert share_devices([base(), base(devices=(1,))], archs) == [{}, {}]
    plan = card.start(base().worker, archs[0])
    assert (card.allowed, plan.cache_bytes) == (H100_BYTES, int(0.3 * (H100_BYTES - card.own)))


def test_only_the_ranks_that_meet_on_a_device_share_it(archs):
    student, teacher = base(memory_share=3, devices=(2,)), base(devices=(1, 2), tensor_parallel_size=2)
    whole = [weight_bytes(base().worker, arch) for arch in archs]
    own = [whole[0], whole[1] // 2 + whole[1]]  # The teacher's sampler is not split, so it has a copy.
    assert share_devices([student, teacher], archs) == [
        {0: DeviceShare(own[0], sum(own), 2, 0.75)},
        {1: DeviceShare(own[1], sum(own), 2, 0.25)},
    ]
    assert weight_bytes(base(backend="megatron").worker, archs[0]) == 2 * whole[0]
    for chosen, sentence in [((0,), "layout takes 2"), ((1, 1), "one GPU twice")]:
        with pytest.raises(UserError, match=sentence):
            share_devices([base(devices=chosen, tensor_parallel_size=2)], archs[:1])


@given(st.lists(st.tuples(st.integers(0, 20 * GIB), st.floats(0.5, 4)), min_size=2, max_size=4), st.integers(40, 200))
def test_the_limits_never_add_up_to_more_than_the_device(bases, gibibytes):
    weights, parts = (sum(column) for column in zip(*bases, strict=True))
    shares = [DeviceShare(own, weights, len(bases), part / parts) for own, part in bases]
    try:
        limits = [share.limit(gibibytes * GIB) for share in shares]
    except UserError:
        assume(False)
    assert sum(limits) + len(bases) * PROCESS_BYTES <= gibibytes * GIB
    assert all(limit >= own + LEAST_WORKING_BYTES for limit, (own, _) in zip(limits, bases, strict=True))


def test_a_supervised_vllm_needs_a_card_of_its_own(archs, monkeypatch):
    student, _ = workers([base(), base()], archs)
    with pytest.raises(UserError, match="--sampler vllm cannot share a GPU"):
        Card(monkeypatch, H100_BYTES).start(replace(student, remote_sampler=RemoteSamplerSettings()), archs[0])


def test_devices_are_counted_among_those_that_the_server_sees():
    hide_other_devices(base().worker)
    assert "CUDA_VISIBLE_DEVICES" not in os.environ
    hide_other_devices(base(devices=(6, 4, 5)).worker)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "6,4,5"
    hide_other_devices(base(devices=(2, 0)).worker)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "5,6"
    with pytest.raises(UserError, match="no device 2"):
        hide_other_devices(base(devices=(2,)).worker)


def test_a_base_model_on_the_cpu_takes_nothing_of_a_gpu(archs):
    teacher = base()
    teacher = replace(teacher, worker=replace(teacher.worker, device="cpu"))
    assert share_devices([base(), teacher], archs) == [{}, {}]
