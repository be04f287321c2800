"""Which ranks share a machine, and the network interface by which the machines reach one another."""

import ipaddress
import os
import socket
from typing import Any

import psutil
import torch.distributed as dist

from rlplug.interfaces.errors import RlplugError


def several_machines() -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE") != os.environ["WORLD_SIZE"]


def first_rank_here() -> int:
    """torchrun numbers each machine's ranks consecutively."""
    return dist.get_rank() - int(os.environ.get("LOCAL_RANK", 0))


def interface_to_others(store: Any, rank: int, size: int) -> str:
    """The name of the interface that leads to the first machine, or on that one, to the others. All ranks call this.

    Left alone, gloo binds what the host's name resolves to, which is loopback on Debian and Ubuntu. The user's
    GLOO_SOCKET_IFNAME comes first.
    """
    chosen = os.environ.get("GLOO_SOCKET_IFNAME")
    if not several_machines():
        return chosen or _interface_with("127.0.0.1")
    port = int(os.environ["MASTER_PORT"])
    # The first machine may know its own name only as loopback, so it learns from the others where they have found it.
    with socket.create_connection((os.environ["MASTER_ADDR"], port)) as connection:
        store.set(f"found_at/{rank}", connection.getpeername()[0])
        own = connection.getsockname()[0]
    found_at = [address.decode() for address in store.multi_get([f"found_at/{each}" for each in range(size)])]
    outside = [address for address in found_at if not ipaddress.ip_address(address).is_loopback]
    if ipaddress.ip_address(own).is_loopback:
        own = outside[0] if outside else "127.0.0.1"
    return chosen or _interface_with(own)


def _interface_with(address: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == address.partition("%")[0] for each in addresses):  # IPv6 adds a zone.
            return str(name)
    raise RlplugError(
        f"The other machines reach this one at {address}, which none of its network interfaces has. "
        "Name the interface that leads to them in GLOO_SOCKET_IFNAME."
    )
