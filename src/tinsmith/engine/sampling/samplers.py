"""Sampling clients, and the weights that each of them stands for."""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass

from tinsmith.engine.catalog.checkpoints import Checkpoints, Source
from tinsmith.engine.sampling.snapshots import KEEP_THEM, Snapshot, Snapshots
from tinsmith.engine.sampling.stability import StabilityRecords
from tinsmith.engine.sessions import Sessions, session_of
from tinsmith.errors import NotFoundError, UserError
from tinsmith.store.errors import StoreError
from tinsmith.store.journal import Damaged, Journal

SAMPLER = "sampler"
"""The kind of their journal entries."""
UNNAMED_KEPT = 256
"""For each model. RL makes a sampler with every step, and never deletes one."""


@dataclass
class Sampler:
    """The server's side of one sampling client: on the base model, on a checkpoint, or on a model's unnamed weights."""

    id: str
    snapshot: str | None = None
    """`None` is the base model."""
    full: bool = False
    """Whether its snapshot has all the weights, and not an adapter."""
    source: Source | None = None
    """The checkpoint that it was opened on."""
    model_id: str | None = None
    """The model that published its weights, if they have no name."""
    seq: int = 0
    """The request of `model_id` that made it."""
    inflight: bool = False
    """Whether it moves on to the weights of its model's later in-flight samplers."""
    joined: int = 0
    """How many further clients have joined it."""
    unpublished: bool = False
    """Whether it is in flight, and its request has yet to succeed. No other sampler follows it before that."""

    @property
    def path(self) -> str | None:
        return self.source.path if self.source else None


def sampler_id(session_id: str, number: int) -> str:
    return f"{session_id}:sample:{number}"


class Samplers:
    """All samplers of live sessions. Each holds on to its snapshot, until it is evicted or its session ends."""

    def __init__(
        self,
        sessions: Sessions,
        snapshots: Snapshots,
        checkpoints: Checkpoints,
        records: StabilityRecords,
        journal: Journal,
        journal_id: str | None = None,
    ) -> None:
        self._journal_id = journal_id
        self._sessions = sessions
        self._snapshots = snapshots
        self._checkpoints = checkpoints
        self._records = records
        self._journal = journal
        self._all: dict[str, Sampler] = {}
        self._by_session: defaultdict[str, dict[str, Sampler]] = defaultdict(dict)
        self._damaged: dict[str, str] = {}
        """Why the journal's entries of these samplers could not be read."""
        self._doubtful: dict[str, str] = {}
        """By model, the same for a sampler that its in-flight ones may have been following."""
        self._unnamed: defaultdict[str, OrderedDict[str, Sampler]] = defaultdict(OrderedDict)
        """By model, the least recently used first."""
        self._inflight: dict[str, Sampler] = {}
        """By model, the one whose weights all its in-flight samplers use."""

    async def recover(self) -> None:
        stored = await self._journal.read(self._sessions.live, SAMPLER)
        self._damaged = {name: entry.message for name, entry in stored.items() if isinstance(entry, Damaged)}
        by_last_use = [sampler for name, sampler in stored.items() if name not in self._damaged]
        for sampler in sorted(by_last_use, key=lambda one: one.seq):
            self.add(sampler)
            if sampler.inflight and not sampler.unpublished:
                self._follow(sampler)
        for name, message in self._damaged.items():
            self._doubtful |= {
                model_id: message for model_id in self._inflight if session_of(model_id) == session_of(name)
            }
        self._snapshots.recover(keep_unknown=bool(self._damaged))
        for sampler in by_last_use:
            if sampler.model_id:
                self._unnamed[sampler.model_id].move_to_end(sampler.id)
                self._snapshots.all.move_to_end(self.own_snapshot(sampler).id)

    def __contains__(self, name: str) -> bool:
        return name in self._all

    def __getitem__(self, name: str) -> Sampler:
        return self._all[name]

    def knows(self, name: str) -> bool:
        """Also of a sampler whose entry in the journal is damaged."""
        return name in self._all or name in self._damaged

    def of_session(self, session_id: str) -> list[str]:
        return list(self._by_session.get(session_id, ()))

    def add(self, sampler: Sampler) -> None:
        self._all[sampler.id] = sampler
        self._by_session[session_of(sampler.id)][sampler.id] = sampler
        if sampler.snapshot:
            snapshot = Snapshot(sampler.snapshot, sampler.full, sampler.model_id, sampler.source)
            self._snapshots.add(snapshot).holders.add(sampler.id)
        if sampler.model_id:
            self._unnamed[sampler.model_id][sampler.id] = sampler

    def own_snapshot(self, sampler: Sampler) -> Snapshot:
        return self._snapshots.all[sampler.snapshot or ""]

    def published(self, sampler: Sampler) -> None:
        """An unnamed sampler's weights have become usable."""
        if sampler.inflight:
            self._follow(sampler)
        kept = self._unnamed[sampler.model_id or ""]
        followed = self._inflight.get(sampler.model_id or "")
        earlier = [other for other in kept.values() if other.seq < sampler.seq and other is not followed]
        room = UNNAMED_KEPT - 1  # This one takes a place too.
        for other in earlier[:-room]:
            self.remove(other.id)

    def _follow(self, sampler: Sampler) -> None:
        """Have its model's in-flight samplers use its weights, unless they have later ones."""
        assert sampler.model_id
        previous = self._inflight.setdefault(sampler.model_id, sampler)
        if previous.seq < sampler.seq:
            self._inflight[sampler.model_id] = sampler
            self._doubtful.pop(sampler.model_id, None)
            self._let_go(previous)

    def _let_go(self, sampler: Sampler) -> None:
        snapshot = self._snapshots.all.get(sampler.snapshot or "")
        if snapshot:
            snapshot.holders.discard(sampler.id)

    def remove(self, name: str) -> None:
        sampler = self._all.pop(name, None)
        if sampler is None:
            return
        del self._by_session[session_of(name)][name]
        if sampler.model_id:
            del self._unnamed[sampler.model_id][sampler.id]
        self._let_go(sampler)
        self._records.release(sampler.id)
        self._journal.write_later({(sampler.id, SAMPLER): None})

    async def create(self, owner: str, session_id: str, number: int, path: str | None) -> str:
        """A sampler on a checkpoint takes a copy of it, and is not affected by what becomes of the checkpoint."""
        session = self._sessions.admit(owner, session_id)
        name = sampler_id(session.id, number)
        if name in self._all:
            return name
        sampler = Sampler(name)
        if path:
            snapshot = await self.named_snapshot(owner, path)
            sampler = Sampler(name, snapshot.id, snapshot.full, snapshot.source)
        if self._journal_id:
            await self._sessions.attach(session, self._journal_id)
        await self._journal.write({(name, SAMPLER): sampler})
        self._sessions.admit(owner, session_id)  # It may have ended meanwhile.
        self.add(sampler)
        if path:
            self._snapshots.prefetch(self.own_snapshot(sampler))
        return name

    async def named_snapshot(self, owner: str, path: str) -> Snapshot:
        checkpoint = await self._checkpoints.loadable(owner, path)
        if checkpoint.spec.head != "logits":
            raise UserError(f"{path} is a value model, which cannot be sampled.")
        return Snapshot(checkpoint.blob, not checkpoint.spec.is_lora, source=Source.of(checkpoint))

    def get(self, owner: str, name: str) -> Sampler:
        self._sessions.touch_active(owner, name)
        damage = self.damage_to(name)
        if damage:
            raise StoreError(damage)
        if name not in self._all:
            raise NotFoundError(
                f"The sampler {name} does not exist, or was evicted as its model keeps {UNNAMED_KEPT}; {KEEP_THEM}."
                + self._sessions.missing_work(name)
            )
        return self._all[name]

    def damage_to(self, name: str) -> str | None:
        """Why the server no longer knows which weights a sampler stands for, if so."""
        sampler = self._all.get(name)
        if sampler is None:
            return self._damaged.get(name)
        if sampler.inflight and not sampler.unpublished:
            return self._doubtful.get(sampler.model_id or "")
        return None

    def weights(self, sampler: Sampler) -> str | None:
        """The snapshot to sample on now."""
        if not sampler.model_id:
            return sampler.snapshot
        kept = self._unnamed[sampler.model_id]
        if next(reversed(kept)) != sampler.id:
            kept.move_to_end(sampler.id)
            self._journal.write_later({(sampler.id, SAMPLER): sampler})  # The entries' order is that of their use.
        followed = self._inflight.get(sampler.model_id)
        if sampler.inflight and followed and followed.seq > sampler.seq:
            return followed.snapshot
        return sampler.snapshot

    async def join(self, owner: str, name: str) -> int:
        """A number that no other client of the sampler has."""
        sampler = self.get(owner, name)
        sampler.joined += 1
        number = sampler.joined
        await self._journal.write({(name, SAMPLER): sampler})
        return number

    def release(self, session_id: str) -> None:
        if session_id not in self._by_session:
            return
        for name in self.of_session(session_id):
            self.remove(name)
        del self._by_session[session_id]
        for by_model in (self._unnamed, self._inflight, self._doubtful):
            for model_id in [name for name in by_model if session_of(name) == session_id]:
                del by_model[model_id]
        self._snapshots.trim()
