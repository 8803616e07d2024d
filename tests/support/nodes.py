"""Two machines on this one: network namespaces joined by a veth pair where they can be made, else loopback."""

import ctypes
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import psutil

from support import free_port, start

_CLONE_NEWNET = 0x40000000


@dataclass
class Node:
    namespace: str | None
    address: str
    interface: str

    def start(self, command, env=None):
        return start(command, {"GLOO_SOCKET_IFNAME": self.interface, **(env or {})}, preexec_fn=self._enter)

    def _enter(self):
        if self.namespace:
            with open(f"/var/run/netns/{self.namespace}") as file:
                assert not ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET)


def _ip(*arguments):
    return subprocess.run(["ip", *arguments], capture_output=True, timeout=30).returncode == 0


@contextmanager
def two_nodes():
    """The pair is made inside the namespaces, so the machine's own network is never touched."""
    nodes = [Node(f"jagline-{os.getpid()}-{number}", f"192.0.2.{number + 1}", "veth0") for number in (0, 1)]
    first, second = (node.namespace for node in nodes)
    with ExitStack() as stack:
        made = bool(shutil.which("ip"))
        for node in nodes:
            if made := made and _ip("netns", "add", node.namespace):
                stack.callback(_ip, "netns", "delete", node.namespace)
        made = made and _ip("-n", first, "link", "add", "veth0", "type", "veth", "peer", "veth0", "netns", second)
        for node in nodes:
            made = made and _ip("-n", node.namespace, "address", "add", f"{node.address}/24", "dev", "veth0")
            made = made and all(_ip("-n", node.namespace, "link", "set", link, "up") for link in ("lo", "veth0"))
        yield nodes if made else [Node(None, "127.0.0.1", "lo")] * 2


@contextmanager
def elastic_agents(nodes, *arguments, env=None):
    """A torchrun agent with one rank on each node, meeting by c10d. Whatever is left of them ends with the block."""
    shared = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=2", "--rdzv-backend=c10d"]
    shared += [f"--rdzv-endpoint={nodes[0].address}:{free_port()}", "--rdzv-id=test"]
    agents = [
        node.start([*shared, f"--local-addr={node.address}", f"--rdzv-conf=is_host={int(not place)}", *arguments], env)
        for place, node in enumerate(nodes)
    ]
    try:
        yield agents
    finally:
        for agent in agents:
            if agent.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    for rank in psutil.Process(agent.pid).children(recursive=True):
                        rank.kill()
                agent.kill()
