"""Several hosts on one Linux machine. Each has its own address, name, processes and disk, in namespaces of its own.

A test under `in_own_network` runs in a network namespace that leads nowhere else. There a `Network` is a bridge, to
which each host is joined by a veth pair. All of it goes when the test ends, and the machine's own network is untouched.
"""

import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
SUBNET = "192.0.2"
"""Set aside for documentation, so that no real host has such an address."""
OWN_ADDRESS = f"{SUBNET}.254"
"""Where the hosts reach the test itself."""
INSIDE = "TINSMITH_TEST_IN_OWN_NETWORK"
WITH_PARENT = ["setpriv", "--pdeathsig", "KILL"]
UNSHARE = [*WITH_PARENT, "unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
PATIENCE_SECONDS = 400
BOOT = """set -e
hostname "$1"
mount --bind "$2/hosts" /etc/hosts
mount --types tmpfs tmpfs /dev/shm
mount --bind "$2" "$(dirname "$2")"
echo booted
exec sleep infinity"""
"""Takes a host's name and disk. The disk is mounted over the folder of all disks, which hides those of the others."""


def in_own_network(test):
    """Have another pytest run this test, in new namespaces. That takes root, or a kernel that allows them to users."""

    @functools.wraps(test)
    def run(**arguments):
        if INSIDE in os.environ:
            test(**arguments)
            return
        env = {name: value for name, value in os.environ.items() if not _belongs_outside(name)}
        env |= {INSIDE: "1", "PATH": f"{env['PATH']}:/usr/sbin:/sbin"}
        for program in ("ip", "setpriv", "unshare", "nsenter"):
            assert shutil.which(program, path=env["PATH"]), f"There is no {program}; install iproute2 and util-linux."
        unshare = UNSHARE if os.geteuid() == 0 else [*UNSHARE, "--map-root-user"]
        trial = subprocess.run([*unshare, "true"], capture_output=True, text=True)
        assert trial.returncode == 0, f"This test makes namespaces; run it as root, not in a container. {trial.stderr}"

        name = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
        with tempfile.TemporaryDirectory() as scratch:
            pytest = [sys.executable, "-m", "pytest", name, "-q", "-p", "no:cacheprovider", "--basetemp", scratch]
            assert subprocess.run([*unshare, *pytest], cwd=ROOT, env=env).returncode == 0, "Its output follows."

    return run


def _belongs_outside(variable):
    return variable.lower().endswith("_proxy") or variable.startswith(("HF_", "PYTEST_", "XDG_", "JAX_COMPILATION"))


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.2)


class Network:
    """A switch, and its `hosts`, named node0, node1 and so on. At the end of a `with` block their logs are printed."""

    def __init__(self, folder, count):
        assert INSIDE in os.environ, "Only a test under in_own_network may change the network."
        ip("link set lo up")
        ip("link add name switch type bridge")
        ip("link set switch address 02:00:00:00:00:fe")  # Or it would change with the bridge's ports.
        ip(f"address add {OWN_ADDRESS}/24 dev switch")
        ip("link set switch up")
        self.hosts = [Host(folder, number, count) for number in range(count)]

    def __enter__(self):
        for host in self.hosts:
            host.power_on()
        return self

    def __exit__(self, *_):
        for host in self.hosts:
            print(f"--- {host.name}\n{host.log()}")


class Host:
    """One machine. Its disk and its log outlast a loss of power."""

    def __init__(self, folder, number, count):
        self.name = f"node{number}"
        self.address = f"{SUBNET}.{number + 1}"
        self.home = folder / "disks"
        """The disk as the host sees it. Every host has its own under this path."""
        self.disk = self.home / self.name
        """The same as the test sees it."""
        self.disk.mkdir(parents=True)
        self._number = number
        self._log = folder / f"{self.name}.log"
        self._log.touch()
        # As Debian and Ubuntu write it, a host's own name stands for a loopback address.
        others = [f"{SUBNET}.{other + 1} node{other}\n" for other in range(count) if other != number]
        (self.disk / "hosts").write_text("".join(["127.0.0.1 localhost\n", f"127.0.1.1 {self.name}\n", *others]))

    def power_on(self):
        command = [*UNSHARE, "--uts", "--ipc", "sh", "-c", BOOT, "boot", self.name, self.disk]
        self._unshare = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert self._unshare.stdout.readline() == "booted\n"
        (self._init,) = psutil.Process(self._unshare.pid).children()
        hardware_address = f"02:00:00:00:00:{self._number + 1:02x}"
        ip(f"link add name {self.name} type veth peer name eth0 address {hardware_address} netns {self._init.pid}")
        ip(f"link set {self.name} up")
        self.connect()
        for setting in ("link set lo up", f"address add {self.address}/24 dev eth0", "link set eth0 up"):
            assert self.start("ip", *setting.split()).wait() == 0

    def power_off(self):
        """The cable goes first, so that no other host is told that a connection has closed."""
        ip(f"link delete {self.name}")
        self._init.send_signal(signal.SIGKILL)
        self._unshare.communicate()

    def disconnect(self):
        """The switch drops this host's packets. Its own interface stays up."""
        ip(f"link set {self.name} nomaster")

    def connect(self):
        ip(f"link set {self.name} master switch")

    def start(self, *command, env=None):
        """A process on this host, which writes to the host's log."""
        own = {"HOME": str(self.home), "TMPDIR": str(self.home)}
        env = os.environ | own | (env or {})
        env.pop("GLOO_SOCKET_IFNAME", None)  # The other tests keep gloo on loopback.
        namespaces = ["--net", "--mount", "--pid", "--uts", "--ipc"]
        enter = ["nsenter", "--target", str(self._init.pid), *namespaces, "env", "--chdir", self.home]
        with self._log.open("ab") as log:
            return subprocess.Popen([*enter, *command], env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def log(self):
        return self._log.read_text(errors="replace")
