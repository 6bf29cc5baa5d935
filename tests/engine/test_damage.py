"""Each file of a killed server's state folder is damaged in turn, on the real trainer and the real checkpoint formats.

Whatever a client then asks must get just the answer of the undamaged folder, or a failure that names the cause.
"""

import asyncio
import random
import re
import shutil

import pytest

from tests.engine.damage import HARMS, files_of, flip_a_bit
from tests.engine.rig import ME, eventually, forward, job
from tests.support.models import tiny_model
from tinsmith.backends.base import Ranks
from tinsmith.engine import core
from tinsmith.engine.errors import WorkerError
from tinsmith.engine.outcomes import Failure
from tinsmith.engine.requests import Optimize
from tinsmith.engine.supervisor import worker
from tinsmith.engine.training import driver, recovery
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.protocol import commands
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.protocol.training import Adam
from tinsmith.weights.parameters import ModelSpec
from tinsmith.worker.executor import Executor
from tinsmith.worker.process import build_backend

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.usefixtures("shared_statements")]
STEP = Optimize(Adam(learning_rate=0.05, eps=1e-3))
TOKENS = [3, 1, 4, 1, 5, 9, 2, 6]
NAMED = re.compile(
    "(is|was) damaged|is corrupt|missing or empty|could not be recovered|cannot be loaded|format version|checksum|lacks"
)


@pytest.fixture(scope="module")
def backend():
    folder = tiny_model("qwen3")
    return build_backend(WorkerSettings(str(folder)), folder, Ranks())


class InlineWorker:
    """The real worker's executor on the test's own event loop. All lives share one backend, so a start is quick."""

    killed = frozen = False

    def __init__(self, backend):
        self.backend = backend
        self.replies = asyncio.Queue()
        self.loop = asyncio.get_running_loop()

    async def connect(self):
        self.replies.put_nowait(commands.Ready(self.backend.capabilities))

    def reply(self, *replies):
        for reply in replies:
            self.loop.call_soon_threadsafe(self.replies.put_nowait, reply)

    def send(self, message):
        if isinstance(message, WorkerSettings):
            arch = read_description(tiny_model("qwen3"))
            self.executor = Executor(
                self.backend, message.base_model, arch, self.reply, lambda: None, message.base_identity
            )
            return
        self.executor.execute(message)
        while self.backend.sampler.busy:
            self.executor.step_sampler()

    async def receive(self):
        return await self.replies.get()

    async def end(self):
        for model_id in list(self.executor._models):
            self.executor._delete(model_id)
        return 0


class Story:
    """A bit of everything that a state folder holds, and the questions that show what has become of it."""

    def __init__(self, rig):
        self.rig = rig

    async def tell(self, monkeypatch):
        rig = self.rig
        trained = await rig.model()
        with monkeypatch.context() as patch:
            patch.setattr(recovery, "REQUESTS", 4)
            await rig.do(trained, forward(TOKENS), STEP, forward(TOKENS[1:]))
            await eventually(lambda: rig.engine.training.models[trained].log.origin.seq == 3)
        self.samplers = [await rig.sampler(trained, inflight=True)]
        await rig.do(trained, STEP)
        await rig.save(trained, "latest")
        for length in range(2, 6):
            await rig.do(trained, forward(TOKENS[:length]), STEP)
        self.samplers.append(await rig.sampler(trained, inflight=True))
        self.paths = [await rig.save(trained, "latest", overwrite=True)]
        self.export = await rig.save(trained, "export", "external_weights")
        resuming = await rig.engine.training.resume(ME, rig.session, next(rig.numbers), self.paths[0], True)
        resumed = (await rig.outcome(resuming)).model_id
        self.paths += [self.export, await rig.engine.uploads.finish(ME, await self.upload())]
        self.open_upload = await self.upload()
        self.unfetched = await rig.submit(resumed, forward(TOKENS))
        await rig.settled()
        await rig.engine.runs.flush()
        await rig.engine.runtime.journal.write({})
        self.next_seqs = {model: rig.engine.training.models[model].log.next_seq for model in (trained, resumed)}

    async def upload(self):
        engine = self.rig.engine
        upload = await engine.uploads.start(ME, ModelSpec(4))
        for name in upload.files:
            await engine.uploads.receive(ME, upload.id, name, await engine.checkpoints.read(ME, self.export, name))
        return upload.id

    async def answers(self):
        questions = {"listing": self.listing(), "unfetched": self.scores(self.unfetched), "upload": self.uploaded()}
        questions |= {model: self.go_on(model, seq) for model, seq in self.next_seqs.items()}
        questions |= {sampler: self.sample(sampler) for sampler in self.samplers}
        questions |= {path: self.sample_from(path) for path in self.paths}
        questions |= {f"download {path}": self.download(path) for path in self.paths[1:]}
        answers = {}
        for name, question in questions.items():
            try:
                answers[name] = await question
            except (UserError, WorkerError) as error:
                answers[name] = Failure.of(error)
        return answers

    async def succeed(self, request_id):
        outcome = await self.rig.outcome(request_id)
        if isinstance(outcome, Failure):
            raise UserError(outcome.message)
        return outcome

    async def scores(self, request_id):
        return (await self.succeed(request_id)).scores.round(4).tolist()

    async def go_on(self, model, seq):
        await self.succeed(await self.rig.submit(model, STEP, seq))
        return await self.scores(await self.rig.submit(model, forward(TOKENS, backward=False), seq + 1))

    async def sample(self, sampler):
        sampled = await self.succeed((await self.rig.ask(sampler, job(*TOKENS))).request_id)
        return sampled.result.completions[0].logprobs.round(4).tolist()

    async def sample_from(self, path):
        session = await self.rig.engine.sessions.create(ME)
        return await self.sample(await self.rig.base_sampler(path, session))

    async def uploaded(self):
        return await self.sample_from(await self.rig.engine.uploads.finish(ME, self.open_upload))

    async def download(self, path):
        checkpoints = self.rig.engine.checkpoints
        files = {}
        for name in await checkpoints.files(ME, path):
            files[name] = b"".join([block async for block in await checkpoints.read(ME, path, name)])
        return files

    async def listing(self):
        columns = ["path", "owner", "spec", "blob", "size", "public", "expires", "created", "base_model"]
        page = await self.rig.engine.checkpoints.page(ME, 99, 0)
        return [[getattr(checkpoint, column) for column in columns] for checkpoint in page.items]


def contents(state):
    return {path: path.read_bytes() for path in files_of(state) if path.name != "lock"}


def work_in(files):
    """The contents of all checkpoints and uploads, wherever they are."""
    return {
        content for path, content in files.items() if {"models", "snapshots", "uploads", "checkpoints"} & {*path.parts}
    }


async def check(story, expected, caplog):
    """Start on the damaged folder. Returns the failures."""
    rig = story.rig
    before = contents(rig.state)
    try:
        await rig.start()
    except UserError as error:
        assert contents(rig.state) == before
        return [str(error)]
    await rig.engine.checkpoints.sweep()
    await rig.stop()  # The second start must know all that the first one found out.
    assert work_in(before) <= work_in(contents(rig.state)), "Something was deleted."
    await rig.start()
    answers = await story.answers()
    failures = {name: answer.message for name, answer in answers.items() if isinstance(answer, Failure)}
    for name in answers.keys() - failures.keys():
        assert answers[name] == expected[name], name
    assert not [record for record in caplog.records if record.exc_info]
    return list(failures.values())


@pytest.mark.parametrize(
    ("seed", "death", "share"),
    [
        (0, "killed", 0.15),
        pytest.param(1, "killed", 1, marks=pytest.mark.long),
        pytest.param(2, "stopped", 1, marks=pytest.mark.long),  # SQLite has then moved all into its main files.
    ],
)
async def test_any_damage_ends_in_the_right_answers_or_a_named_failure(
    idle_rig, backend, seed, death, share, monkeypatch, caplog
):
    rig = idle_rig
    rng = random.Random(seed)
    monkeypatch.setattr(worker, "WorkerProcess", lambda: InlineWorker(backend))
    monkeypatch.setattr(driver, "RETRY_SECONDS", ())
    monkeypatch.setattr(core, "TICK_SECONDS", 1)
    monkeypatch.setattr(core, "STORE_SECONDS", 5)
    await rig.start()
    story = Story(rig)
    await story.tell(monkeypatch)
    original = rig.folder / "original"
    if death == "stopped":
        await rig.stop()
        shutil.copytree(rig.state, original)
        await rig.start()
    else:
        await rig.kill_server(lambda: shutil.copytree(rig.state, original))
    expected = await story.answers()
    assert not [answer for answer in expected.values() if isinstance(answer, Failure)]

    files = [path.relative_to(original) for path in files_of(original)]
    if death == "stopped":
        files = [file for file in files if ".db" in file.name]
    cases = [(file, harm) for file in files for harm in HARMS]
    cases += [(file, flip_a_bit) for file in files if file.name.endswith((".db", "-wal"))] * 10
    problems = []
    for file, harm in rng.sample(cases, int(share * len(cases))):
        await rig.stop()
        shutil.rmtree(rig.state)
        shutil.copytree(original, rig.state)
        harm(rig.state / file, rng)
        caplog.clear()
        print(harm.__name__, file, flush=True)
        try:
            unnamed = [message for message in await check(story, expected, caplog) if not NAMED.search(message)]
            assert not unnamed
        except Exception as error:
            problems.append(f"{harm.__name__} {file}: {error!r:.500}")
            print(problems[-1], flush=True)
    assert not problems, "\n".join(problems)
