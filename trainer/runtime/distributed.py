"""The ranks of a job. One process is world size 1 of the same thing."""

import json
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from jagline.configs.common.errors import UserError
from jagline.configs.run import TrainConfig
from jagline.trainer.runtime import failures
from jagline.trainer.runtime.machine import usable_cores

# Rank 0 may profile data or verify a checkpoint for hours. A dead peer is noticed by its closed socket, not by this.
_PATIENCE = timedelta(days=7)
_control_groups: dict[Any, Any] = {}


@dataclass(frozen=True)
class World:
    """Messages between ranks are tensors, bytes or JSON, and never pickles."""

    rank: int
    size: int
    local_size: int
    device: torch.device
    cores: int  # this rank's share
    control: Any  # a gloo group, for tensors on the host

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def broadcast_bytes(self, content: bytes = b"") -> bytes:
        """Rank 0's bytes, on every rank."""
        if self.size == 1:
            return content
        size = torch.tensor([len(content)])
        dist.broadcast(size, 0, self.control)
        buffer = bytearray(content) if self.is_rank_zero else bytearray(int(size))
        if buffer:
            dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, self.control)
        return bytes(buffer)

    def broadcast(self, decision: Callable[[], Any]) -> Any:
        """Calls `decision` on rank 0, and gives its JSON result to every rank."""
        return json.loads(self.broadcast_bytes(json.dumps(decision()).encode() if self.is_rank_zero else b""))

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """On rank 0, every rank's tensor, on the host; elsewhere nothing. They may differ in their first dimension."""
        tensor = tensor.cpu().contiguous()
        if self.size == 1:
            return [tensor]
        lengths = self.sum(torch.tensor([len(tensor) * (rank == self.rank) for rank in range(self.size)])).tolist()
        padded = torch.cat([tensor, tensor.new_zeros(max(lengths) - len(tensor), *tensor.shape[1:])])
        parts = [torch.empty_like(padded) for _ in lengths] if self.is_rank_zero else None
        dist.gather(padded, parts, 0, self.control)
        return [part[:length] for part, length in zip(parts or [], lengths, strict=False)]

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, on every rank."""
        parts = self.gather(torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8))
        return list(self.broadcast(lambda: [json.loads(part.numpy().tobytes()) for part in parts]))

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over all ranks, on the host."""
        total = tensor.to("cpu", copy=True)
        if self.size > 1:
            dist.all_reduce(total, group=self.control)
        return total


def join(train: TrainConfig) -> World:
    """Joins the process group that torchrun describes in the environment, or the one that is already up."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    device = _device(train.device, local_rank)
    if not dist.is_initialized():
        _start_group(device)
    if dist.get_backend() == {"cpu": "nccl", "cuda": "gloo"}[device.type]:
        raise UserError(
            f"This process has already joined a {dist.get_backend()} group, which cannot serve "
            f"train.device={device.type}."
        )
    size = dist.get_world_size()
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if dist.group.WORLD not in _control_groups:
        on_host = dist.get_backend() == "gloo"
        _control_groups[dist.group.WORLD] = (
            dist.group.WORLD if on_host else dist.new_group(timeout=_PATIENCE, backend="gloo")
        )
    cores = max(usable_cores() // local_size, 1)
    torch.set_num_threads(train.threads or min(torch.get_num_threads(), cores))
    return World(dist.get_rank(), size, local_size, device, cores, _control_groups[dist.group.WORLD])


def _device(choice: str, local_rank: int) -> torch.device:
    if choice == "cpu" or (choice == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if local_rank >= (count := torch.cuda.device_count()):
        raise UserError(
            f"Local rank {local_rank} needs a GPU, but torch sees {count}. Start fewer ranks, or set train.device=cpu."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _start_group(device: torch.device) -> None:
    size = int(os.environ.get("WORLD_SIZE", 1))
    loopback = os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost")
    if (loopback or size == int(os.environ.get("LOCAL_WORLD_SIZE", 1))) and "lo" in dict(
        socket.if_nameindex()
    ).values():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store: Any = dist.HashStore()
    rank = 0
    if size > 1:
        shared, rank, size = next(dist.rendezvous("env://"))
        # torchrun's store outlives a restart, and with it the addresses of the ranks that died.
        prefix = f"jagline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        store = dist.PrefixStore(prefix, shared)
        failures.watch(dist.PrefixStore(prefix, shared.clone()), rank)
    backend, timeout = ("nccl", None) if device.type == "cuda" else ("gloo", _PATIENCE)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    failures.at_normal_exit(_end_group)


def _end_group() -> None:
    _control_groups.clear()
    if dist.is_initialized():
        dist.destroy_process_group()
