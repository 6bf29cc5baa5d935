"""Clearing away what a run that was killed has left at work: its server, and its session's requests.

The caller holds the output folder's lock, so whatever is found here belongs to no living run.
"""

import contextlib
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import httpx
import psutil

from tinsmith.rl.servers import Connection

SESSION_FILE = ".session"
KILL_SECONDS = 30


def kill_orphaned_server(state_dir: Path) -> None:
    """It stops by itself, but first finishes the dead run's requests, and meanwhile holds the folder and the device."""
    doomed = []
    for process in psutil.process_iter(["cmdline"]):
        with contextlib.suppress(psutil.Error):
            if _was_started_for(process, state_dir):
                doomed += [process, *process.children(recursive=True)]
    for process in doomed:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + KILL_SECONDS
    while any(map(_is_alive, doomed)) and time.monotonic() < deadline:
        time.sleep(0.02)


@contextlib.contextmanager
def replacing_session(server: Connection, output_dir: Path) -> Iterator[None]:
    """End the session of the run before, whose requests the server would go on with, and note this one's."""
    assert server.http
    file = output_dir / SESSION_FILE
    if file.exists():
        session = quote(file.read_text(errors="replace"), safe="")
        body = {"reason": {"type": "interrupted"}, "detail": "The run was killed, and has been started again."}
        # It may have been on another server, or have expired. If this one cannot be reached, the next request says so.
        with contextlib.suppress(httpx.HTTPError):
            server.http.post(f"/api/v1/sessions/{session}/finish", json=body)
    file.write_text(server.service.holder.get_session_id())
    try:
        yield
    finally:
        file.unlink(missing_ok=True)


def _was_started_for(process: psutil.Process, state_dir: Path) -> bool:
    """Only a server that a run has started has `--stop-on-eof`. One that a person has started is left alone."""
    arguments = process.info["cmdline"] or []
    if "--stop-on-eof" not in arguments:
        return False
    folders = [value for flag, value in itertools.pairwise(arguments) if flag == "--state-dir"]
    return any(Path(process.cwd(), folder).resolve() == state_dir.resolve() for folder in folders)


def _is_alive(process: psutil.Process) -> bool:
    """In a container, nobody may reap an orphan. It holds its files until its last thread has gone."""
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False
