"""Finding rank 0, and the address at which the other ranks reach this one."""

import socket


def locate(rendezvous: str) -> tuple[socket.AddressFamily, tuple]:
    """The family and the socket address of HOST:PORT. IPv4 is preferred."""
    host, _, port = rendezvous.rpartition(":")
    family, *_, address = min(socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM))
    return family, address


def own_address(rendezvous: str) -> str:
    """This host's IP address on the way to rank 0.

    Gloo would go by the host's name, which may resolve to any address or to none. On Debian it is a loopback one.
    """
    family, (host, port, *_) = locate(rendezvous)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, port or 1))  # This only looks up the route.
        return probe.getsockname()[0]
