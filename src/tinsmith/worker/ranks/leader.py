"""Rank 0: the one that the engine talks to."""

import socket
import sys
import traceback
from typing import NoReturn

from tinsmith.protocol.commands import Ready
from tinsmith.protocol.settings import WorkerSettings, served_description
from tinsmith.worker.link import EngineLink
from tinsmith.worker.loop import Loop
from tinsmith.worker.process import (
    PassTooLargeError,
    build_backend,
    explain_start,
    fetch_base_model,
    hide_other_devices,
)
from tinsmith.worker.ranks.group import RankGroup
from tinsmith.worker.ranks.relay import relayed


def lead(connection: socket.socket, settings: WorkerSettings) -> NoReturn:
    """The whole life of rank 0: form the group, build the backend, and serve the engine's calls."""
    link = EngineLink(connection)
    try:
        hide_other_devices(settings)
        folder = fetch_base_model(settings)
        arch = served_description(folder, settings)
        group = RankGroup(settings, link)
        group.start_together()
        backend = build_backend(settings, folder, group.ranks)
        group.wait_until_ready()
    except Exception as error:
        link.abort(explain_start(error, settings))
    link.send(Ready(backend.capabilities))
    try:
        if group.ranks.size > 1:
            backend = relayed(backend, group.broadcast)
        remote = bool(settings.remote_sampler)
        Loop(link, backend, settings.base_model, arch, remote, settings.base_identity).run()
    except PassTooLargeError as error:
        print(f"Rank 0: {error.__cause__}", file=sys.stderr)
        link.abort(error.report)
    except BaseException:
        traceback.print_exc()
        link.abort()
