"""The fake worker without a process, for tests that start the server or the worker many times."""

import asyncio
import contextlib
import json
import signal

from tests.engine.fake_worker import CAPABILITIES, CRASH, HOLD, Fake
from tinsmith.protocol import commands


class InlineWorker(Fake):
    """The fake worker on the test's own event loop, so that a death costs no start of a process."""

    killed = frozen = False

    def __init__(self, folder, rng):
        self.folder, self.rng = folder, rng
        self.start_empty()
        self.calls, self.replies = asyncio.Queue(), asyncio.Queue()

    def note(self, *entry):
        pass

    async def connect(self):
        self.send(commands.Ready(CAPABILITIES))
        self.serving = asyncio.create_task(self.serve())

    async def serve(self):
        while True:
            if self.later and (self.calls.empty() or self.rng.random() < 0.3):
                number = self.rng.choice(list(self.later))
                self.answer(number, self.later.pop(number)[1])
            else:
                call = await self.calls.get()
                self.answer(call.call_id, getattr(self, type(call.command).__name__.lower()), **vars(call.command))
            await asyncio.sleep(self.rng.choice([0, 0, 0, 0.002]))

    def send(self, message):
        if isinstance(message, commands.Call):
            self.calls.put_nowait(message)
        elif isinstance(message, commands.Reply):
            self.replies.put_nowait(message)

    async def receive(self):
        return await self.replies.get()

    def kill(self):
        self.serving.cancel()
        self.replies.put_nowait(None)

    async def end(self):
        self.serving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self.serving
        return -signal.SIGKILL


class OrderlyWorker(InlineWorker):
    """As the process does, it logs its commands, obeys the switches, and dies of `CRASH`."""

    def __init__(self, folder):
        super().__init__(folder, rng=None)

    def note(self, *entry):
        with (self.folder / "commands").open("a") as log:
            print(json.dumps(entry), file=log)

    def misbehave(self, tokens):
        if CRASH in tokens:
            self.kill()
            raise asyncio.CancelledError
        super().misbehave(tokens)

    async def serve(self):
        self.note("Start", None)
        while True:
            while not self.calls.empty():
                await self.execute(self.calls.get_nowait())
            for number, (switch, action) in list(self.later.items()):
                if not self.on(switch):
                    del self.later[number]
                    self.answer(number, action)
            await asyncio.sleep(0.002)

    async def execute(self, call):
        command = call.command
        if isinstance(command, commands.Run) and any(HOLD in one.examples.tokens for one in command.segments):
            self.note("Hold")
            while self.on("hold"):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        self.answer(call.call_id, getattr(self, type(command).__name__.lower()), **vars(command))
