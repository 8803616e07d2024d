"""Lets ranks find each other on a store and start the default process group. The trainer and PERSIA both use it."""

import json
import os
import socket
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import torch.distributed as dist

from jagline.configs.common.errors import UserError

# Rank 0 may profile data or verify a checkpoint for hours. A dead peer is noticed by its closed socket, so the timeout
# can be long.
PATIENCE = timedelta(days=7)
_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Peer:
    """What a rank tells the others before there is a process group."""

    host: str
    network: str  # the same for ranks that can reach each other on loopback
    binds_loopback: bool
    backend: str


def attempt_prefix(store: Any, rank: int, size: int) -> str:
    """Returns a key prefix that the live ranks share, and that no earlier attempt has used.

    torchrun's store outlives a restart, and still holds the addresses of the ranks that died. Its restart count is no
    help, as each agent keeps its own. So each rank draws a new ticket, and rank 0 answers tickets until all ranks have
    joined.
    """
    if rank > 0:
        prefix: str = store.get(f"jagline/ticket/{store.add('jagline/tickets', 1)}").decode()
        store.add(f"{prefix}/joined", 1)
        return prefix
    prefix = f"jagline/{uuid.uuid4().hex}"
    answered = 0
    deadline = time.monotonic() + store.timeout.total_seconds()
    while (joined := store.add(f"{prefix}/joined", 0) + 1) < size:
        if time.monotonic() > deadline:
            raise UserError(f"Only {joined} of {size} ranks joined within {store.timeout}. Check that all started.")
        drawn = store.add("jagline/tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"jagline/ticket/{ticket}", prefix)
        answered = drawn
        time.sleep(_POLL_SECONDS)
    return prefix


def start_process_group(
    backend: str, store: Any, rank: int, size: int, on_one_machine: bool, timeout: timedelta | None = None
) -> None:
    """Starts the default process group. `store` must be prefixed for this attempt, or None for a single rank."""
    if on_one_machine and "lo" in dict(socket.if_nameindex()).values():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if store is not None:
        this_peer = Peer(socket.gethostname(), _network(), _gloo_binds_loopback(), backend)
        store.set(f"peer/{rank}", json.dumps(asdict(this_peer)))
        check_peers([Peer(**json.loads(store.get(f"peer/{peer}"))) for peer in range(size)])
    store = dist.HashStore() if store is None else store
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def check_peers(peers: list[Peer]) -> None:
    """Refuses a setup that would otherwise hang, or fail with a bare "Connection refused"."""
    for rank, peer in enumerate(peers):
        if peer.backend != peers[0].backend:
            raise UserError(
                f"Rank 0 on {peers[0].host} would use {peers[0].backend}, but rank {rank} on {peer.host} would use "
                f"{peer.backend}, so only some machines see a GPU. Run `jagline doctor` on each, or choose one device "
                "for all, as with train.device=cpu."
            )
    if len({(peer.host, peer.network) for peer in peers}) > 1:
        for rank, peer in enumerate(peers):
            if peer.binds_loopback:
                raise UserError(
                    f"The job spans several machines, but rank {rank} on {peer.host} would listen on loopback, where "
                    "the others cannot reach it. On every machine, set GLOO_SOCKET_IFNAME to the network interface "
                    "that joins them, such as eth0 (`ip address` lists them)."
                )


def _network() -> str:
    """Returns text that identifies this boot of the kernel and this network namespace."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/net")
    return ""


def _gloo_binds_loopback() -> bool:
    """Returns whether gloo would listen on loopback.

    Gloo uses the named interfaces, or else the first address of the host name that it can bind, or else loopback.
    """
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        return "lo" in interfaces.split(",")
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return ip_address(address[0]).is_loopback
    return True
