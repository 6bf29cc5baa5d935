import queue

import numpy as np
import pytest

from tests.support.worker import PATIENCE_SECONDS
from tinsmith.errors import UserError
from tinsmith.protocol.commands import Done, Failed
from tinsmith.worker import saving

ENTRY = ("weights", "name", np.zeros(100, np.uint8))


@pytest.fixture
def save(monkeypatch):
    monkeypatch.setattr(saving, "WAITING_BYTES", 500)
    replies = queue.SimpleQueue()
    saver = saving.Saver(replies.put)

    def save(entries, write):
        saver.save(7, entries, write)
        return replies.get(timeout=PATIENCE_SECONDS)

    return save


def test_copies_stay_within_the_bound_however_large_the_model(save):
    copied = []

    def greatest_lead(entries):
        return max(len(copied) - written for written, _ in enumerate(entries, 1))

    reply = save((copied.append(None) or ENTRY for _ in range(1000)), greatest_lead)
    assert len(copied) == 1000
    assert reply.value <= 6


def test_a_writer_that_fails_frees_the_computing_thread(save):
    def fail(entries):
        raise UserError("Full.")

    assert save([ENTRY] * 100, fail) == Failed(7, "Full.", by_user=False)
    assert save([ENTRY] * 100, lambda entries: len(list(entries))) == Done(7, 100)


def test_a_read_that_is_refused_fails_the_save(save):
    def entries():
        yield ENTRY
        raise UserError("No memory.")

    assert save(entries(), list) == Failed(7, "No memory.", by_user=False)
