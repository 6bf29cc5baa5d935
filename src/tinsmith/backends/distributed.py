"""Starting `torch.distributed`: gloo for tensors on a CPU, and NCCL for those on a GPU."""

import ipaddress
import os
import socket

import psutil
import torch
import torch.distributed as dist

from tinsmith.backends.base import Ranks
from tinsmith.backends.network import locate, own_address
from tinsmith.devices.collectives import COLLECTIVE_TIMEOUT


def start_process_group(ranks: Ranks, device: torch.device) -> None:
    """Returns once all ranks have called it."""
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    rendezvous = ranks.rendezvous or "127.0.0.1:0"
    family, address = locate(rendezvous)
    _choose_interface(own_address(rendezvous))
    store: dist.Store = dist.HashStore()
    if ranks.size > 1:
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server(address, family=family).detach() if ranks.rank == 0 else None
        store = dist.TCPStore(
            address[0], address[1], ranks.size, ranks.rank == 0, COLLECTIVE_TIMEOUT, master_listen_fd=listener
        )
    dist.init_process_group(backend, store=store, rank=ranks.rank, world_size=ranks.size, timeout=COLLECTIVE_TIMEOUT)


def _choose_interface(own: str) -> None:
    """The one that has this IP address."""
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            if ipaddress.ip_address(own).is_loopback:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
