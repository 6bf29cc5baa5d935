"""`python -m tinsmith.worker FD`: one rank. The first message on the socket says which."""

import faulthandler
import os
import signal
import socket
import sys

from tinsmith.protocol.channel import receive
from tinsmith.worker.ranks.follower import Assignment, follow
from tinsmith.worker.ranks.leader import lead

# Ctrl-C reaches every process, and the server needs this one to drain.
signal.signal(signal.SIGINT, signal.SIG_IGN)
# `kill -USR1` prints where each thread is, even if it hangs in a collective.
faulthandler.register(signal.SIGUSR1)
# By default torch's threads spin so long that a busy CPU halves their speed.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")

connection = socket.socket(fileno=int(sys.argv[1]))
connection.setblocking(True)
connection.set_inheritable(False)
try:
    _first_message = receive(connection)
except (EOFError, OSError):
    sys.exit()
if isinstance(_first_message, Assignment):
    follow(connection, _first_message)
else:
    lead(connection, _first_message)
