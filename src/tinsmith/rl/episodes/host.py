"""The process that loads the user's file once, and forks a copy of itself for each episode.

A thread could not be stopped when a tool hangs, and a tool that crashes would take the run with it.
"""

import os
import random
import signal
import socket
import sys
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np

from tinsmith.errors import UserError
from tinsmith.rl.user_code import short_trace


def main(descriptor: int) -> None:
    """Each byte on the control socket brings an episode's socket. When it closes, the run is over, or dead."""
    control = socket.socket(fileno=descriptor)
    with Connection(os.dup(descriptor)) as setup:
        try:
            served = setup.recv()()
        except UserError as error:
            setup.send((str(error), None))
            return
        setup.send((None, served.description))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps the episodes' processes.
    while True:
        _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not descriptors:
            os.killpg(os.getpid(), signal.SIGKILL)  # This process leads a group, with all that it has started.
        if os.fork() == 0:
            control.close()
            _serve_episode(served, Connection(descriptors[0]))
        os.close(descriptors[0])


def _serve_episode(served: Any, connection: Connection) -> NoReturn:
    """Answer each call of a method with `(error, result)`."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.set_inheritable(connection.fileno(), False)
        seed = connection.recv()
        random.seed(seed)
        np.random.seed(seed)
        connection.send(os.getpid())
        while True:
            method, arguments = connection.recv()
            try:
                connection.send((None, getattr(served, method)(*arguments)))
            except (Exception, SystemExit) as error:
                connection.send((short_trace(error).encode(errors="replace").decode(), None))
    finally:
        os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
