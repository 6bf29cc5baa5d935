"""A worker whose model is four numbers, and which misbehaves when it meets certain tokens.

Its arguments are a folder, where it logs each command and looks for switches, and its socket.
`test_worker_contract.py` holds it to what the real worker does.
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
from tinsmith.protocol.sampling import Completion, PromptScores, SampleProgress, SampleResult, TokenScores

CRASH, HANG, REFUSE, NAN, HOLD = range(500, 505)
"""What has `HOLD` waits while the switch `hold` is on. Saves wait for `hold-saves`, and fail under `disk-full`."""
TOKENS_PER_PASS = 16
MAX_SAMPLE_TOKENS = 100
CAPABILITIES = commands.Capabilities("fake", TOKENS_PER_PASS, MAX_SAMPLE_TOKENS, True, False)


class SaveError(Exception):
    """A save that cannot be written is never the client's fault."""


class Fake:
    def __init__(self, folder, connection):
        self.folder, self.connection = folder, connection
        self.log = (folder / "commands").open("a", buffering=1)
        self.start_empty()

    def start_empty(self):
        self.models = {}
        self.snapshots = {None: 0.0}
        self.later = {}
        """For each call that is not answered yet, the switch that holds it and the action that answers it."""
        self.samples = set()

    def send(self, reply):
        channel.send(self.connection, reply)

    def on(self, switch):
        return (self.folder / switch).exists()

    def note(self, *entry):
        print(json.dumps(entry), file=self.log)

    def lose_rank_if(self, switch):
        """The switch's file holds how many more times."""
        times = int((self.folder / switch).read_text()) if self.on(switch) else 0
        if times:
            (self.folder / switch).write_text(str(times - 1))
            self.send(commands.RankLost())
            os._exit(1)

    def serve(self):
        self.note("Start", os.getpid())
        if self.on("refuse-start"):
            return self.send(commands.Failed(0, "No such device.", True))
        self.lose_rank_if("lose-rank-at-start")
        self.send(commands.Ready(CAPABILITIES))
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
        except (UserError, SaveError) as error:
            self.send(commands.Failed(number, str(error), by_user=isinstance(error, UserError)))

    def model(self, model_id):
        if model_id not in self.models:
            raise UserError(f"The model {model_id} is not loaded.")
        return self.models[model_id]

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
        model = {"rank": spec.rank, "weights": 1.0, "first_moments": 0.0, "second_moments": 0.0, "gradients": 0.0}
        if checkpoint:
            saved = self.read(checkpoint)
            if saved["rank"] != spec.rank:
                raise UserError(f"The checkpoint has rank {saved['rank']}, but the model {spec.rank}.")
            for part in parts:
                if part not in saved:
                    raise UserError(f"The checkpoint holds no {part}.")
                model[part] = saved[part]
        self.models[model_id] = model

    def delete(self, model_id):
        self.note("Delete", model_id)
        self.models.pop(model_id, None)

    def run(self, segments, backward):
        self.note("Run", [[segment.model_id, segment.examples.tokens.tolist()] for segment in segments], backward)
        tokens = np.concatenate([segment.examples.tokens for segment in segments])
        self.lose_rank_if("lose-rank-in-run")
        while HOLD in tokens and self.on("hold"):
            time.sleep(0.01)
        self.misbehave([REFUSE] if self.on("refuse-run") else tokens)
        models = [self.model(segment.model_id) for segment in segments]
        scores = []
        for model, segment in zip(models, segments, strict=True):
            examples = segment.examples
            poison = np.nan if NAN in examples.tokens else 0
            scores.append(np.full(examples.targets.shape, -abs(model["weights"]) + poison, np.float32))
            if not np.isfinite(examples.inputs.get("weights", 0)).all():
                poison = np.nan
            if backward:
                model["gradients"] += float(examples.tokens.sum() + poison)
        return scores

    def step(self, model_id, adam):
        self.note("Step", model_id)
        model = self.model(model_id)
        norm, model["gradients"] = model["gradients"], 0.0
        if np.isfinite(norm):
            model["first_moments"] = model["first_moments"] / 2 + norm
            model["weights"] += adam.learning_rate * model["first_moments"]
        return norm

    def save(self, model_id, folder, parts):
        self.note("Save", model_id, parts)
        self.misbehave([CRASH] if self.on("crash-saves") else [])
        model = self.model(model_id)
        content = json.dumps({part: model[part] for part in ("rank", *parts)})

        def write():
            if self.on("disk-full"):
                raise SaveError("No space left on device.")
            try:
                folder.mkdir()
                (folder / "model.json").write_text(content.ljust(1000))
            except OSError as error:
                raise SaveError(f"The checkpoint could not be written: {error.strerror}.") from None

        self.later[self.call_id] = ("hold-saves", write)

    def publish(self, snapshot, model_id):
        self.note("Publish", snapshot)
        if self.on("refuse-publish"):
            raise UserError("Out of memory.")
        self.snapshots[snapshot] = self.model(model_id)["weights"]

    def loadsnapshot(self, snapshot, checkpoint):
        self.note("LoadSnapshot", snapshot)
        self.snapshots[snapshot] = self.read(checkpoint)["weights"]

    def dropsnapshot(self, snapshot):
        self.snapshots.pop(snapshot, None)

    def sample(self, job):
        self.note("Sample", job.prompt.tolist())
        self.misbehave(job.prompt)
        if job.snapshot not in self.snapshots:
            raise UserError(f"The snapshot {job.snapshot} is not loaded.")
        if len(job.prompt) + job.max_tokens > MAX_SAMPLE_TOKENS:
            raise UserError(f"The sampler holds at most {MAX_SAMPLE_TOKENS} tokens.")
        result = draw(job, -self.snapshots[job.snapshot])
        if job.stream:
            for index, completion in enumerate(result.completions):
                self.send(commands.Progress(self.call_id, SampleProgress(index, completion)))
        self.samples.add(self.call_id)
        self.later[self.call_id] = ("hold" if HOLD in job.prompt else "never", lambda: result)

    def cancel(self, call_id):
        self.note("Cancel")
        if call_id in self.samples and self.later.pop(call_id, None):
            self.send(commands.Failed(call_id, "The sample was cancelled.", True))


def draw(job, logprob):
    """Random tokens, which all have the given logprob."""

    def top_k(rows, k):
        ids = np.random.default_rng(job.seed).integers(400, size=(rows, k), dtype=np.int32)
        return TokenScores(ids, np.full((rows, k), -4, np.float32)) if k else None

    completions = []
    for tokens in np.random.default_rng(job.seed).integers(400, size=(job.num_samples, job.max_tokens), dtype=np.int32):
        stops = np.flatnonzero(np.isin(tokens, job.stop_tokens))
        length = stops[0] + 1 if len(stops) else job.max_tokens
        logprobs = np.full(length, logprob, np.float32)
        reason = "stop" if len(stops) else "length"
        completions.append(Completion(tokens[:length], logprobs, reason, top_k(length, job.top_k_logprobs)))
    if not job.scoring:
        return SampleResult(completions)
    rows = len(job.prompt) - job.scoring.first
    targets = job.scoring.targets
    prompt = PromptScores(
        logprobs=np.full(rows, logprob, np.float32),
        top_k=top_k(rows, job.scoring.top_k),
        targets=None if targets is None else np.where(targets < 0, 0, logprob).astype(np.float32),
        alternatives=top_k(rows, job.scoring.alternatives),
    )
    return SampleResult(completions, prompt)


if __name__ == "__main__":
    link = socket.socket(fileno=int(sys.argv[2]))
    channel.receive(link)
    try:
        Fake(Path(sys.argv[1]), link).serve()
    except (EOFError, OSError):
        sys.exit()
