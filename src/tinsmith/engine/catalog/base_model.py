"""Settling, when the server starts, which weights `--base-model` stands for."""

import logging
from dataclasses import replace
from pathlib import Path

from tinsmith.engine.settings import EngineSettings
from tinsmith.errors import UserError
from tinsmith.store.base_pins import BasePinTable
from tinsmith.store.database import Database
from tinsmith.store.records import BasePin
from tinsmith.weights.base_model import Check, cached_commit, fetch_served_model, is_folder
from tinsmith.weights.identity import BaseIdentity, identity_of

log = logging.getLogger(__name__)


def pin_base_model(
    settings: EngineSettings, db: Database, journal_id: str, holds_models: bool, check: Check = lambda _: None
) -> tuple[Path, BaseIdentity]:
    """Fetch the base model, and record it as that of the journal. Returns its folder and its identity.

    While the journal has active sessions, it stays the model that they were using. So it does while the journal
    `holds_models`, since an ended session's model may still have a checkpoint to save.
    `check` may refuse the model before its weights are downloaded.
    """
    name = settings.worker.base_model
    table = BasePinTable(db)
    pin = None
    wanted = settings.revision
    commit = None
    under_way = holds_models or table.has_active_sessions(journal_id)
    if under_way:
        pin = table.get(journal_id)
        if pin and pin.base_identity.name == name and settings.revision in (None, pin.revision):
            wanted = pin.revision
            commit = pin.base_identity.commit
        elif pin is None and wanted is None and not is_folder(name):
            commit = cached_commit(name)  # The first release recorded nothing, and ran what it downloaded last.
    if commit:
        log.info("Sessions are under way, so %s stays at revision %s", name, commit)

    worker = settings.worker
    folder = fetch_served_model(name, commit or wanted, worker.random_weights, worker.tiny_layers, check)
    identity = identity_of(name, folder, worker.quantize)
    if under_way:
        # The first release's sessions are taken to be on these files, but it never rounded any.
        earlier = pin.base_identity if pin else replace(identity, fingerprint=identity.files_fingerprint)
        if earlier.fingerprint != identity.fingerprint:
            _refuse_unless_allowed(settings, earlier, identity)
    table.put(BasePin(journal=journal_id, base_identity=identity, revision=wanted))
    log.info("The base model is %s", identity)
    if worker.random_weights:
        log.warning("RANDOM WEIGHTS: this is not the real %s. What it samples and learns means nothing.", name)
    return folder, identity


def _refuse_unless_allowed(settings: EngineSettings, pinned: BaseIdentity, found: BaseIdentity) -> None:
    problem = (
        f"The sessions in {settings.state_dir} are under way on {pinned}, and this is another base model: {found}."
    )
    if settings.allow_other_base:
        log.warning("%s They go on with this one, as --allow-other-base is given.", problem)
        return
    remedy = "Leave out --revision" if pinned.commit and pinned.name == found.name else "Put the earlier model back"
    if pinned.change_of_form(found):
        remedy = f"Run Tinsmith {pinned.change_of_form(found)}"
    raise UserError(
        f"{problem} {remedy} to let them go on, or give another --state-dir, "
        "or give --allow-other-base to move them onto this one. Nothing was changed."
    )
