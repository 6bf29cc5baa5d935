"""Packing the datums of all models into passes, with each model taking its turn."""

import asyncio
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from tinsmith.batching.prefixes import STRETCH, Budget, PrefixTree, find_prefixes
from tinsmith.engine.supervisor.isolation import CrashRecord
from tinsmith.engine.supervisor.worker import Call, Worker
from tinsmith.engine.training.gathering import Gathering
from tinsmith.protocol.commands import Done, Failed, Run
from tinsmith.protocol.training import Examples, Segment

MOST_SHARED_TARGETS = 64
"""The output layer pads all of a pass's targets to the widest, so a request with more for each token does not share."""
MOST_SORTED_DATUMS = 2048
"""Finding the prefixes of more would hold up the event loop, so a larger request is cut as it came."""
SMALL_REQUEST = 1 / 8
"""Of a pass's tokens. A larger request keeps the device busy by itself, and waits for no other."""


@dataclass(eq=False)
class Work:
    """One request's datums on their way through the worker."""

    model_id: str
    examples: Examples
    backward: bool
    crash_record: CrashRecord
    shareable: bool
    """Whether other requests may be in its passes."""
    sent: int = 0
    """In datums, counted in its `order`."""
    passes: int = 0
    seconds: float = 0.0
    """Its share of the worker's time."""
    scores: list[np.ndarray] = field(default_factory=list)
    failure: Failed | None = None
    failed_in_shared_pass: bool = False
    dispatched: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once its last datum has been sent, or it has failed."""
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once it has all its scores, or has failed."""

    def __post_init__(self) -> None:
        lengths = self.examples.lengths
        self.order = np.arange(len(lengths))
        """Its datums, in the order in which they are sent."""
        self.tree = PrefixTree(lengths, np.zeros_like(lengths))
        """Their lengths and shared prefixes, in that order."""

    @property
    def tokens_left(self) -> int:
        return int(self.tree.lengths[self.sent :].sum())

    @property
    def may_share(self) -> bool:
        """A request that is suspected of a failure or a crash has passes of its own, and so has a wide one."""
        if self.examples.targets.shape[1] > MOST_SHARED_TARGETS:
            return False
        return self.shareable and self.crash_record.max_concurrency == math.inf

    def sort_by_prefix(self, before: "Work | None") -> None:
        """Make neighbours of the datums that share a prefix. The SDK may have left some in the request `before`."""
        if len(self.order) > MOST_SORTED_DATUMS:
            return
        self.order, tree = find_prefixes([self.examples])
        shared = tree.shared.copy()
        if before:
            _, pair = find_prefixes([before.examples.select(before.order[-1:]), self.examples.select(self.order[:1])])
            shared[0] = pair.shared[1]
        self.tree = PrefixTree(tree.lengths, shared)

    def take(self, room: int, at_least: int) -> Segment | None:
        """The next whole datums that fit into `room` tokens, but no fewer than `at_least`."""
        fitting = int(self.tree.lengths[self.sent :].cumsum().searchsorted(room, "right"))
        count = max(at_least, fitting)
        return self.take_datums(count) if count else None

    def take_datums(self, count: int) -> Segment:
        """The next `count` datums, or all that are left."""
        datums = self.order[self.sent : self.sent + count]
        self.sent += len(datums)
        self.passes += 1
        return Segment(self.model_id, self.examples.select(datums))

    def restore_order(self) -> None:
        """Once it has all its scores, put them in the order in which the datums came."""
        if (np.diff(self.order) == 1).all():
            return
        as_sent = np.concatenate(self.scores)
        self.scores = [np.empty_like(as_sent)]
        self.scores[0][self.examples.token_indices(self.order)] = as_sent


class Passes:
    """The scheduler of training: it fills passes with the waiting datums of all models, round robin.

    One pass runs, and another waits behind it in the worker, unless holding it back may let it fill up.
    A prefix that a model's datums share counts once, and such a group is not cut if it fits into a pass.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._queues: dict[str, deque[Work]] = {}
        """In the order of their turns."""
        self._under_way = 0
        self._gathering = Gathering(self._send)
        self.count = 0
        self.tokens = 0

    def add(self, work: Work) -> None:
        if not self._queues and not self._under_way:
            self._gathering.begin()
        self._gathering.note_arrival(work.model_id)
        queue = self._queues.setdefault(work.model_id, deque())
        if self._worker.shares_prefixes:
            work.sort_by_prefix(queue[-1] if queue else None)
        queue.append(work)
        self._send_soon()

    def withdraw(self, model_id: str) -> None:
        self._queues.pop(model_id, None)

    def _send_soon(self) -> None:
        # Not at once: first the requests that are ready now join in, and a step gets ahead of the next pass.
        asyncio.get_running_loop().call_soon(self._send)

    def _send(self) -> None:
        if not self._queues or self._under_way >= 2:
            return
        budget = self._worker.tokens_per_pass
        if self._under_way and not self._worth_sending_early(budget):
            return
        if self._gathering.is_waiting and self._worth_waiting(budget):
            fills_the_wait = self._gathering.will_wait_long and self._fit_a_graph()
            if not fills_the_wait:
                return
        else:
            self._gathering.end()
        works, segments = self._pack(budget)
        call = self._worker.call(Run(segments, works[0].backward), *(work.crash_record for work in works))
        call.answer.add_done_callback(lambda _: self._answered(call, works, segments))
        self._under_way += 1
        self._send_soon()

    def _waiting_works(self) -> Iterator[Work]:
        return chain.from_iterable(self._queues.values())

    def _worth_sending_early(self, budget: int) -> bool:
        for work in self._waiting_works():
            budget -= work.tokens_left
            if budget <= 0 or work.sent:
                return True
        return False

    def _worth_waiting(self, budget: int) -> bool:
        sizes = [work.tokens_left for work in self._waiting_works()]
        return max(sizes) <= SMALL_REQUEST * budget and sum(sizes) < budget

    def _fit_a_graph(self) -> bool:
        """Whether all the waiting datums fit a CUDA graph, so that a pass of their own costs little beyond its tokens.

        A full model takes no graph, but would not share a micro-batch in a later pass either.
        """
        works = list(self._waiting_works())
        limits = self._worker.graph_limits
        tokens = sum(work.tokens_left for work in works)
        datums = sum(len(work.order) - work.sent for work in works)
        is_small = tokens <= limits.tokens and datums <= limits.datums and len(self._queues) <= limits.models
        return is_small and not any(work.examples.images for work in works)

    def _pack(self, budget: int) -> tuple[list[Work], list[Segment]]:
        works: list[Work] = []
        segments: list[Segment] = []
        room = budget
        group_tokens = self._worker.tokens_per_group
        for model_id, queue in list(self._queues.items()):
            if room <= 0:
                break
            if works and not _can_share(works[0], queue[0]):
                continue
            count, charge = _next_datums(self._waiting_datums(queue, budget), budget, room, group_tokens)
            if not count:
                continue
            room -= charge
            while count:
                work = queue[0]
                works.append(work)
                segments.append(work.take_datums(count))
                count -= len(segments[-1].examples.lengths)
                if not work.tokens_left:
                    queue.popleft()
                    work.dispatched.set()
            del self._queues[model_id]  # It has had its turn, and goes to the back.
            if queue:
                self._queues[model_id] = queue
        return works, segments

    def _waiting_datums(self, queue: deque[Work], budget: int) -> PrefixTree:
        """A model's next datums, from requests that may be in one pass, until they are too many for any pass."""
        lengths: list[np.ndarray] = []
        shared = []
        charged = 0
        for work in queue:
            if lengths and (charged > STRETCH * budget or not _can_share(queue[0], work)):
                break
            lengths.append(work.tree.lengths[work.sent :])
            shared.append(work.tree.shared[work.sent :])
            charged += int(work.tree.charges[work.sent :].sum())
        return PrefixTree(np.concatenate(lengths), np.concatenate(shared) * self._worker.shares_prefixes)

    def _answered(self, call: Call, works: list[Work], segments: list[Segment]) -> None:
        self._under_way -= 1
        answer = call.answer.result()
        if isinstance(answer, Done):
            tokens = sum(len(segment.examples.tokens) for segment in segments)
            self._gathering.note_pass((work.model_id for work in works), call.seconds)
            self.count += 1
            self.tokens += tokens
            for work, scores in zip(works, answer.value, strict=True):
                work.scores.append(scores)
                work.seconds += call.seconds * len(scores) / tokens
                if len(work.scores) == work.passes and not work.tokens_left:
                    work.restore_order()
                    work.ended.set()
        elif answer:
            for work in works:
                self._fail(work, answer, shared=len(works) > 1)
        self._send_soon()

    def _fail(self, work: Work, failure: Failed, shared: bool) -> None:
        if not work.failure:
            work.failure = failure
            work.failed_in_shared_pass = shared
        queue = self._queues.get(work.model_id)
        if queue and work in queue:
            queue.remove(work)
            if not queue:
                self.withdraw(work.model_id)
        work.dispatched.set()
        work.ended.set()


def _next_datums(waiting: PrefixTree, budget: int, room: int, group_tokens: int) -> tuple[int, int]:
    """How many datums go into a pass that has `room` tokens of its `budget` left, and what they count as.

    A group of up to `group_tokens` may go by itself beyond the budget. So may a datum of any length.
    """
    whole_pass = Budget(budget, STRETCH * budget)
    ends = waiting.group_ends(whole_pass)
    if room < budget:
        count = waiting.longest_run(0, ends, Budget(room))
    else:
        count = max(1, waiting.longest_run(0, ends, whole_pass))
        if count < waiting.first_group and waiting.charge(0, waiting.first_group) <= group_tokens:
            count = waiting.first_group
    return count, waiting.charge(0, count)


def _can_share(first: Work, other: Work) -> bool:
    return first.backward == other.backward and first.may_share and other.may_share
