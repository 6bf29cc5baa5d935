"""The sampler's top k for each sampled token, kept for the losses that need it, and put into their requests."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tinsmith.engine.requests import Forward, Span
from tinsmith.engine.sessions import Sessions, session_of
from tinsmith.errors import UserError
from tinsmith.protocol.sampling import Completion, SampleResult
from tinsmith.store.journal import Journal

RECORD = "record"
"""The kind of their journal entries, each the whole result of one sample request."""
TOP_K = 16
BUDGET_BYTES = 4 << 30
LEAST_BYTES = 8 << 10
"""What a record counts as at least, which bounds their number."""


def _parent(name: str) -> str:
    """The request of a sequence, or the sampler of a request."""
    return name.rpartition(":")[0]


class StabilityRecords:
    """The results of the samples that asked to be recorded, each with the sampler's top k for every token.

    They stay in the journal for as long as their sampler, or until the budget pushes the oldest out.
    """

    def __init__(self, sessions: Sessions, journal: Journal) -> None:
        self._sessions = sessions
        self._journal = journal
        self._sizes: dict[str, int] = {}
        self._by_sampler: defaultdict[str, set[str]] = defaultdict(set)
        self.bytes = 0

    async def recover(self) -> None:
        for request_id, size in (await self._journal.sizes(self._sessions.live, RECORD)).items():
            self._index(request_id, size)

    def _index(self, request_id: str, size: int) -> None:
        self._sizes[request_id] = max(size, LEAST_BYTES)
        self._by_sampler[_parent(request_id)].add(request_id)
        self.bytes += self._sizes[request_id]
        while self.bytes > BUDGET_BYTES:
            self._drop(next(iter(self._sizes)))

    def _drop(self, request_id: str) -> None:
        self.bytes -= self._sizes.pop(request_id)
        self._by_sampler[_parent(request_id)].remove(request_id)
        self._journal.write_later({(request_id, RECORD): None})

    def release(self, sampler_id: str) -> None:
        for request_id in list(self._by_sampler[sampler_id]):
            self._drop(request_id)
        del self._by_sampler[sampler_id]

    def release_session(self, session_id: str) -> None:
        """Also those of samples that ended after their sampler had gone."""
        for sampler_id in [name for name in self._by_sampler if session_of(name) == session_id]:
            self.release(sampler_id)

    async def keep(self, request_id: str, result: SampleResult) -> None:
        await self._journal.write({(request_id, RECORD): result})
        self._index(request_id, sum(2 * one.top_k.logprobs.nbytes for one in result.completions if one.top_k))

    async def find(self, request_ids: set[str]) -> dict[str, SampleResult]:
        known = [request_id for request_id in request_ids if request_id in self._sizes]
        if not known:
            return {}
        stored = await self._journal.read(known, RECORD)
        return {name: result for name, result in stored.items() if isinstance(result, SampleResult)}

    async def widen(self, owner: str, request: Forward) -> Forward:
        """Put the sampler's top k beside each sampled target, as `Loss.needs_sampler_top_k` describes."""
        own_sessions = {session.id for session in self._sessions.live.values() if session.owner == owner}
        own_sequences = [span.sequence_id for span in request.spans if session_of(span.sequence_id) in own_sessions]
        results = await self.find({_parent(sequence_id) for sequence_id in own_sequences})
        sequences = {
            f"{request_id}:{index}": completion
            for request_id, result in results.items()
            for index, completion in enumerate(result.completions)
        }
        return await asyncio.to_thread(_widen, request, sequences)


def _widen(request: Forward, sequences: Mapping[str, Completion]) -> Forward:
    examples = request.examples
    targets = np.zeros((len(examples.tokens), 1 + TOP_K), np.int32)
    targets[:, :1] = examples.targets
    probabilities = np.zeros(targets.shape, np.float32)
    uncovered = examples.inputs["advantages"][:, 0] != 0
    for span in request.spans:
        start = examples.offsets[span.datum] + span.position
        rows = slice(start, start + span.length)
        ids, logprobs = _recorded(span, sequences.get(span.sequence_id), targets[rows, 0])
        columns = slice(1, 1 + ids.shape[1])
        targets[rows, columns] = ids
        probabilities[rows, columns] = np.exp(logprobs)
        uncovered[rows] = False
    if uncovered.any():
        datum = examples.offsets.searchsorted(uncovered.argmax(), "right") - 1
        raise UserError(f"Datum {datum}: {examples.loss} needs a sampled provenance span wherever advantages is not 0.")
    inputs = {**examples.inputs, "sampler_probs": probabilities}
    return replace(request, examples=replace(examples, targets=targets, inputs=inputs), spans=())


def _recorded(span: Span, sequence: Completion | None, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if sequence is None or sequence.top_k is None:
        raise UserError(
            f"Datum {span.datum}: the server holds no stability record of the sequence {span.sequence_id}; "
            "sample with record_stability_info=True, and train while that sampler lasts."
        )
    rows = slice(span.offset, span.offset + span.length)
    if not np.array_equal(sequence.tokens[rows], targets):
        raise UserError(f"Datum {span.datum}: target_tokens differ from the tokens of the sequence {span.sequence_id}.")
    return sequence.top_k.ids[rows, :TOP_K], sequence.top_k.logprobs[rows, :TOP_K]
