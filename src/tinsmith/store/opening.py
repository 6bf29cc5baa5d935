"""Opening all that a server stores, in an order that changes nothing before everything has been checked."""

import contextlib
import logging
from collections.abc import Collection, Iterator

from tinsmith.store.codec import Codec
from tinsmith.store.database import Database
from tinsmith.store.errors import DamagedError, StoreError
from tinsmith.store.folder import StateFolder
from tinsmith.store.inspection import check_journal
from tinsmith.store.journal import Journal
from tinsmith.store.sessions import abandon_journal, reattach_journal

log = logging.getLogger(__name__)


def inspect_journal(state: StateFolder, codec: Codec, kinds: Collection[str]) -> str | None:
    """Refuse a journal that a newer Tinsmith wrote. Returns why it is damaged, if it is."""
    try:
        check_journal(state.journal, codec, kinds)
    except DamagedError as error:
        return str(error)
    return None


@contextlib.contextmanager
def making_room(state: StateFolder) -> Iterator[None]:
    """Around the start of a server: on a full disk it gets some of the reserve, and if it still fails, it says why."""
    if state.reserve.disk_is_full:
        state.reserve.spend()
    try:
        yield
    except StoreError as error:
        if state.reserve.disk_is_full:
            raise StoreError(f"{error} The disk of {state.root} is full; free a few megabytes on it.") from error
        raise
    state.reserve.refill()


def open_journal(state: StateFolder, db: Database, codec: Codec, damage: str | None) -> Journal:
    """A journal that cannot be trusted is set aside with all its files, and its sessions end with the cause.

    Nobody can tell which models its lost part was about, so none of them may go on.
    """
    journal_ids = {state.journal_id, state.derived_journal_id}
    is_absent = not state.journal.exists() or not state.journal.stat().st_size
    if damage or is_absent:
        cause = damage or f"The journal {state.journal} is missing or empty."
        ended = db.run_blocking(lambda sql: abandon_journal(sql, journal_ids, cause))
        has_files = any(state.models.iterdir()) or any(state.snapshots.iterdir()) or any(state.uploads.iterdir())
        if damage or ended or has_files:
            folder = state.set_work_aside()
            log.error("%s Its %d sessions have ended, and its files are now in %s.", cause, ended, folder)
    with contextlib.ExitStack() as on_failure:
        journal = Journal(state.journal, codec, state.reserve)
        on_failure.callback(journal.close)
        session_ids = journal.all_roots_blocking()
        db.run_blocking(
            lambda sql: reattach_journal(sql, state.base_model, state.journal_id, state.derived_journal_id, session_ids)
        )
        on_failure.pop_all()
    return journal
