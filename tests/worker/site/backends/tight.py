"""A backend whose gradient is the sum of the tokens, and whose last rank has memory for only a few of them."""

import time

import numpy as np
from tinsmith.backends.fake import FAULTS, Fake

from tinsmith.backends.base import Backend
from tinsmith.protocol.commands import Capabilities

ROOM = 8


class Tight(Fake):
    def __init__(self, settings, folder, ranks):
        super().__init__(settings, folder, ranks)
        self.last = ranks.rank == ranks.size - 1

    def run(self, segments, backward):
        for segment in segments:
            model = self.models[segment.model_id]
            model["sum"] = model.get("sum", 0) + backward * int(segment.examples.tokens.sum())
        if sum(len(segment.examples.tokens) for segment in segments) > ROOM:
            if self.last:
                raise FAULTS["memory"]
            time.sleep(3600)  # As in a collective.
        return [np.zeros(segment.examples.targets.shape, np.float32) for segment in segments]

    def step(self, model_id, adam, number):
        return self.models[model_id].pop("sum", 0)


def build(settings, folder, ranks):
    tight = Tight(settings, folder, ranks)
    return Backend(tight, tight, Capabilities("none", 2 * ROOM, 1, True, True))
