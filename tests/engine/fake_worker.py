"""A worker whose model is four numbers, and which misbehaves when it meets certain tokens.

Its arguments are a folder, where it logs each command and looks for switches, and its socket.
"""

import json
import os
import select
import socket
import sys
import time
from pathlib import Path

import numpy as np

from tinsmith.errors import UserError
from tinsmith.protocol import channel, commands
from tinsmith.protocol.sampling import Completion, SampleProgress, SampleResult, TokenScores

CRASH, HANG, REFUSE, NAN, HOLD = range(500, 505)
"""What has `HOLD` waits while the switch `hold` is on. Saves wait for `hold-saves`, and fail under `disk-full`."""
TOKENS_PER_PASS = 16


class Fake:
    def __init__(self, folder, connection):
        self.folder, self.connection = folder, connection
        self.log = (folder / "commands").open("a", buffering=1)
        self.models, self.snapshots, self.later = {}, {None: 0.0}, {}

    def send(self, reply):
        channel.send(self.connection, reply)

    def on(self, switch):
        return (self.folder / switch).exists()

    def note(self, *entry):
        print(json.dumps(entry), file=self.log)

    def serve(self):
        self.note("Start", os.getpid())
        if self.on("refuse-start"):
            return self.send(commands.Failed(0, "No such device.", True))
        self.send(commands.Ready(commands.Capabilities("fake", TOKENS_PER_PASS, 100, True, False)))
        while True:
            if select.select([self.connection], [], [], 0.02)[0]:
                call = channel.receive(self.connection)
                self.answer(call.call_id, getattr(self, type(call.command).__name__.lower()), **vars(call.command))
            else:
                self.send(commands.Alive({"fake_models": len(self.models)}))
            for call_id, (switch, action) in list(self.later.items()):
                if not self.on(switch):
                    del self.later[call_id]
                    self.answer(call_id, action)

    def answer(self, number, action, **arguments):
        self.call_id = number
        try:
            value = action(**arguments)
            if number not in self.later:
                self.send(commands.Done(number, value))
        except UserError as error:
            self.send(commands.Failed(number, str(error), True))

    def misbehave(self, tokens):
        if CRASH in tokens:
            os._exit(1)
        if HANG in tokens:
            time.sleep(3600)
        if REFUSE in tokens:
            raise UserError("Out of memory.")

    def read(self, checkpoint):
        try:
            return json.loads((checkpoint / "model.json").read_text())
        except (OSError, ValueError):
            raise UserError(f"{checkpoint} is corrupt.") from None

    def create(self, model_id, spec, checkpoint, parts):
        self.note("Create", model_id, bool(checkpoint))
        saved = self.read(checkpoint) if checkpoint else {}
        self.models[model_id] = {"weights": 1.0, "first_moments": 0.0, "second_moments": 0.0, "gradients": 0.0}
        self.models[model_id].update({part: saved[part] for part in parts})

    def delete(self, model_id):
        self.note("Delete", model_id)
        self.models.pop(model_id, None)

    def run(self, segments, backward):
        self.note("Run", [[segment.model_id, segment.examples.tokens.tolist()] for segment in segments], backward)
        tokens = np.concatenate([segment.examples.tokens for segment in segments])
        while HOLD in tokens and self.on("hold"):
            time.sleep(0.01)
        self.misbehave([REFUSE] if self.on("refuse-run") else tokens)
        scores = []
        for segment in segments:
            model, examples = self.models[segment.model_id], segment.examples
            poison = np.nan if NAN in examples.tokens else 0
            scores.append(np.full(examples.targets.shape, -abs(model["weights"]) + poison, np.float32))
            model["gradients"] += float(examples.tokens.sum() + poison) if backward else 0
        return scores

    def step(self, model_id, adam):
        self.note("Step", model_id)
        model = self.models[model_id]
        norm, model["gradients"] = model["gradients"], 0.0
        if np.isfinite(norm):
            model["first_moments"] = model["first_moments"] / 2 + norm
            model["weights"] += adam.learning_rate * model["first_moments"]
        return norm

    def save(self, model_id, folder, parts):
        self.note("Save", model_id, parts)
        content = json.dumps({part: self.models[model_id][part] for part in parts})

        def write():
            if self.on("disk-full"):
                raise UserError("No space left on device.")
            folder.mkdir()
            (folder / "model.json").write_text(content.ljust(1000))

        self.later[self.call_id] = ("hold-saves", write)

    def publish(self, snapshot, model_id):
        self.note("Publish", snapshot)
        if self.on("refuse-publish"):
            raise UserError("Out of memory.")
        self.snapshots[snapshot] = self.models[model_id]["weights"]

    def loadsnapshot(self, snapshot, checkpoint):
        self.note("LoadSnapshot", snapshot)
        self.snapshots[snapshot] = self.read(checkpoint)["weights"]

    def dropsnapshot(self, snapshot):
        self.snapshots.pop(snapshot, None)

    def sample(self, job):
        self.note("Sample", job.prompt.tolist())
        self.misbehave(job.prompt)
        rng, shape = np.random.default_rng(job.seed), (job.max_tokens, job.top_k_logprobs)
        logprobs = np.full(job.max_tokens, -self.snapshots[job.snapshot], np.float32)
        top_k = TokenScores(rng.integers(400, size=shape, dtype=np.int32), np.full(shape, -4, np.float32))
        drawn = np.random.default_rng(job.seed).integers(400, size=(job.num_samples, job.max_tokens), dtype=np.int32)
        completions = [
            Completion(tokens, logprobs, "length", top_k if job.top_k_logprobs else None) for tokens in drawn
        ]
        if job.stream:
            self.send(commands.Progress(self.call_id, SampleProgress(0, completions[0])))
        self.later[self.call_id] = ("hold" if HOLD in job.prompt else "never", lambda: SampleResult(completions))

    def cancel(self, call_id):
        self.note("Cancel")
        if self.later.pop(call_id, None):
            self.send(commands.Failed(call_id, "Cancelled.", True))


if __name__ == "__main__":
    link = socket.socket(fileno=int(sys.argv[2]))
    channel.receive(link)
    try:
        Fake(Path(sys.argv[1]), link).serve()
    except (EOFError, OSError):
        sys.exit()
