"""The ranks of a server that was started on this machine, and where each of them is at the moment."""

import contextlib
import re
import signal
import time

import psutil

from tinsmith.launch import LocalServer

DUMP_SECONDS = 0.5
FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


def local_ranks(server: LocalServer) -> list[psutil.Process]:
    """In the order of their numbers, which is the one in which they were started."""
    ranks = []
    for process in psutil.Process(server.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "tinsmith.worker" in process.cmdline():
                ranks.append(process)
    return sorted(ranks, key=lambda process: (process.create_time(), process.pid))


def where_ranks_are(server: LocalServer) -> list[str]:
    """A line for each rank. On this signal a rank writes its threads' stacks to the log, the main thread's last."""
    lines = []
    for rank, process in enumerate(local_ranks(server)):
        known = server.log.stat().st_size
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal.SIGUSR1)
        time.sleep(DUMP_SECONDS)
        dump = server.log.read_bytes()[known:].decode(errors="replace")
        frames = FRAME.findall(dump.rpartition("(most recent call first)")[2])
        lines.append(f"Rank {rank} {_place(frames)}")
    return lines


def _place(frames: list[tuple[str, str, str]]) -> str:
    """The innermost frame, and the innermost one of Tinsmith's own if that is another."""
    if not frames:
        return "does not say where it is."
    own = [frame for frame in frames if "/tinsmith/" in frame[0]]
    shown = dict.fromkeys([frames[0], *own[:1]])
    return "is in " + ", called from ".join(f"{function} ({file}:{line})" for file, line, function in shown)
