"""Measurements beside the yardstick's workloads, through the same SDK calls. Each returns its figures."""

import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tinker import TrainingClient, types
from yardstick import Workloads, measure, ready, sft_lengths

NEIGHBOURS_PAUSE = 0.05
"""Seconds between a neighbour's steps."""


def timed(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


class Probes(Workloads):
    @contextlib.contextmanager
    def neighbours(self, count: int) -> Iterator[None]:
        """While the block lasts, this many other tenants train, publish and sample, in small steps."""
        ended = threading.Event()

        def work(trainer: TrainingClient) -> None:
            while not ended.wait(NEIGHBOURS_PAUSE):
                self._sft_step(trainer, sft_lengths(2, self._scale))
                sampler = ready(trainer.save_weights_and_get_sampling_client())
                for reply in [self._ask(sampler, self._scaled(100), 200) for _ in range(3)]:
                    reply.result()

        with ThreadPoolExecutor(max(count, 1)) as pool:
            tenants = [pool.submit(work, self._trainer()) for _ in range(count)]
            try:
                yield
            finally:
                ended.set()
        for tenant in tenants:
            tenant.result()

    def new_shapes(self) -> dict[str, float]:
        """The longest wait beyond the usual that a length or batch size costs when it is first seen."""
        trainer, rng = self._trainer(), np.random.default_rng(2)
        sampler = ready(trainer.save_weights_and_get_sampling_client())

        def sample(count: int, length: int) -> None:
            params = types.SamplingParams(
                max_tokens=4, top_p=float(rng.choice([1, 0.9])), top_k=int(rng.choice([-1, 9]))
            )
            sampler.sample(types.ModelInput.from_ints(self._tokens(length)), count, params).result()

        stalls = []
        for count, length in [(1, 2), (3, 17), (1, 1025), (70, 7), (5, 801), (1, 4999), (17, 129), (200, 33)]:
            length = max(2, int(length * self._scale))
            for work, arguments in [(self._sft_step, (trainer, [length] * count)), (sample, (count, length))]:
                stalls.append(timed(work, *arguments) - timed(work, *arguments))
        return {"longest_stall_s": max(stalls)}

    def crowd(self) -> dict[str, float]:
        """64 tenants, each taking two steps on 4 examples, all at once."""
        with ThreadPoolExecutor(64) as pool:
            trainers = list(pool.map(lambda _: self._trainer(), range(64)))
            lengths = sft_lengths(256, self._scale)
            batches = [lengths[i::64] for i in range(64)]
            rounds = [timed(lambda: list(pool.map(self._sft_step, trainers, batches))) for _ in range(2)]
        return {"tokens_per_s": sum(lengths) / rounds[1]}

    def adapters(self) -> dict[str, float]:
        """Creating 64 adapters, all at once."""
        with ThreadPoolExecutor(64) as pool:
            return {"seconds": timed(lambda: list(pool.map(lambda _: self._trainer(), range(64))))}

    def long_sequence(self) -> dict[str, float]:
        """One step on a single example of 32,768 tokens."""
        return {"seconds": timed(self._sft_step, self._trainer(), [int(32768 * self._scale)])}

    def publish(self) -> dict[str, float]:
        """From asking for a sampling client on an adapter to having it."""
        return self._publish(32)

    def full_weights(self) -> dict[str, float]:
        """The `sft` workload and publishing, with `rank` 0."""
        trainer = ready(self._service.create_lora_training_client(base_model=self._model, rank=0))
        sft = measure(lambda: self._sft_step(trainer, sft_lengths(64, self._scale)), 3)
        return {"sft_tokens_per_s": sft["tokens_per_s"], **self._publish(0)}

    def _publish(self, rank: int) -> dict[str, float]:
        trainer, seconds = ready(self._service.create_lora_training_client(base_model=self._model, rank=rank)), []
        for _ in range(3):
            self._sft_step(trainer, sft_lengths(64, self._scale))
            seconds.append(timed(lambda: ready(trainer.save_weights_and_get_sampling_client())))
        return {"publish_ms": 1000 * statistics.median(seconds)}
