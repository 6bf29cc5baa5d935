"""A backend that computes nothing, writes each rank's calls to a file, and misbehaves on request.

Its `override_transformer_config` is {what: {"rank": ..., "fault": ...}}, with "build" or a method's name as what.
"""

import json
import os
import sys
import time

import numpy as np

from tinsmith.backends.base import Backend
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.protocol.commands import Capabilities
from tinsmith.protocol.sampling import SampleResult
from tinsmith.weights.parameters import trainable_shapes

FAULTS = {
    "refuse": UserError("Not this one."),
    "crash": RuntimeError("A bug."),
    "memory": RuntimeError("CUDA out of memory. Tried to allocate 2 GiB.\nAnd much more."),
    "import": ModuleNotFoundError(name="flax"),
}


def total(tensors):
    return sum(float(tensor.sum()) for _, tensor in tensors)


class Fake:
    """Both trainer and sampler."""

    def __init__(self, settings, folder, ranks):
        self.arch, self.rank = read_description(folder), ranks.rank
        self.faults = settings.config.override_transformer_config
        self.log = (settings.scratch_dir / f"{ranks.rank}.jsonl").open("w", buffering=1)
        self.models, self.jobs = {}, {}
        self.note("build", os.getpid(), vars(ranks), sorted({"torch", "jax", "transformers"} & set(sys.modules)))

    def note(self, what, *details):
        print(json.dumps([what, *details]), file=self.log)
        fault = self.faults.get(what)
        if fault and fault.get("rank", self.rank) == self.rank:
            if fault["fault"] == "hang":
                time.sleep(3600)
            raise FAULTS[fault["fault"]]

    def create(self, model_id, spec):
        self.note("create", model_id)
        self.models[model_id] = {"shapes": trainable_shapes(self.arch, spec)}

    def delete(self, model_id):
        self.note("delete", model_id)
        del self.models[model_id]

    def write(self, model_id, part, tensors):
        self.models[model_id][part] = dict(tensors)
        self.note(f"write {part}", model_id, total(self.models[model_id][part].items()))

    def read(self, model_id, part):
        model = self.models[model_id]
        for name, shape in model["shapes"].items():
            yield name, model.get(part, {}).get(name, np.zeros(shape, np.float32)).copy()
        self.note("read", model_id, part)

    def weights(self, model_id):
        return self.read(model_id, "weights")

    def run(self, segments, backward):
        self.note("run", [segment.model_id for segment in segments])
        return [segment.examples.tokens for segment in segments]

    def step(self, model_id=None, adam=None, number=None):
        if model_id is None:
            return self.step_sampler()
        self.note("step", model_id, number)
        for tensor in self.models[model_id]["weights"].values():
            tensor += 1
        return number * adam.learning_rate

    def idle(self):
        self.note("idle")

    def gauges(self):
        return {"models": len(self.models)}

    def publish(self, snapshot, spec, tensors):
        self.note("begin", snapshot, total([next(tensors)]))
        self.note("publish", snapshot, total(tensors))

    def drop(self, snapshot):
        self.note("drop", snapshot)

    def submit(self, job_id, job):
        self.note("submit", job_id)
        self.jobs[job_id] = job.max_tokens

    def cancel(self, job_id):
        self.note("cancel", job_id)
        del self.jobs[job_id]

    @property
    def busy(self):
        return bool(self.jobs)

    def step_sampler(self):
        self.note("decode", len(self.jobs))
        ended = [job_id for job_id, left in self.jobs.items() if left == 1]
        self.jobs = {job_id: left - 1 for job_id, left in self.jobs.items() if left > 1}
        return [(job_id, SampleResult([])) for job_id in ended]


def build(settings, folder, ranks):
    fake = Fake(settings, folder, ranks)
    return Backend(fake, fake, Capabilities("none", 1, 1, True, True))
