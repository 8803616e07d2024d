"""The ranks of a job, and messages between them. A single process is simply a world of size 1."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from jagline.configs.common.errors import UserError
from jagline.configs.run import TrainConfig
from jagline.trainer.runtime import disks, failures
from jagline.trainer.runtime.machine import usable_cores
from jagline.trainer.runtime.rendezvous import PATIENCE, attempt_prefix, start_process_group
from jagline.trainer.runtime.slurm import RANK_CORES, take_rank_from_slurm

_control_groups: dict[Any, Any] = {}


@dataclass(frozen=True)
class World:
    """This process's place among the ranks. Messages between ranks are tensors, bytes or JSON, and never pickles."""

    rank: int
    size: int
    local_size: int
    device: torch.device
    cores: int  # this rank's share of the machine's cores
    control: Any  # a gloo group, for tensors on the host

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def broadcast_bytes(self, content: bytes = b"") -> bytes:
        """Returns rank 0's bytes on every rank."""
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
        """Returns every rank's tensor on rank 0, on the host, and an empty list elsewhere.

        First dimensions may differ.
        """
        tensor = tensor.cpu().contiguous()
        if self.size == 1:
            return [tensor]
        lengths = self.sum(
            torch.tensor([len(tensor) if rank == self.rank else 0 for rank in range(self.size)])
        ).tolist()
        if not self.is_rank_zero:
            if tensor.numel():
                dist.send(tensor, 0, self.control)
            return []
        # This sends point to point, since dist.gather would need every rank's tensor padded to the longest.
        parts = [tensor, *(tensor.new_empty(length, *tensor.shape[1:]) for length in lengths[1:])]
        for rank, part in enumerate(parts):
            if rank and part.numel():
                dist.recv(part, rank, self.control)
        return parts

    def gather_bytes(self, content: bytes) -> list[bytes]:
        """Returns every rank's bytes on rank 0, and an empty list elsewhere."""
        sent = torch.frombuffer(bytearray(content), dtype=torch.uint8) if content else torch.zeros(0, dtype=torch.uint8)
        return [part.numpy().tobytes() for part in self.gather(sent)]

    def all_gather(self, value: Any) -> list[Any]:
        """Returns every rank's JSON value on every rank."""
        parts = self.gather(torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8))
        return list(self.broadcast(lambda: [json.loads(part.numpy().tobytes()) for part in parts]))

    def sum(self, tensor: Tensor) -> Tensor:
        """Returns the sum over all ranks, on the host."""
        total = tensor.to("cpu", copy=True)
        if self.size > 1:
            dist.all_reduce(total, group=self.control)
        return total

    def barrier(self) -> None:
        """Waits for all ranks on the host.

        Call it after work of uneven length, since a wait inside NCCL would time out.
        """
        if self.size > 1:
            dist.barrier(self.control)

    def share(self, folder: Path) -> None:
        """Waits for all ranks, and gives every machine the files that any rank wrote into this working folder."""
        disks.share_files(self, folder)

    def on_each_disk(self, folder: Path, action: Callable[[], object]) -> None:
        """Calls `action` once for each copy of this working folder, while the other ranks wait."""
        if self.rank in disks.keepers_of(self, folder):
            action()
        self.barrier()


def join(train: TrainConfig) -> World:
    """Joins the process group that torchrun or srun describes in the environment, or the one that is already up."""
    take_rank_from_slurm()
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    device = _device(train.device, local_rank)
    if not dist.is_initialized():
        _start_group(device, train.timeout_seconds)
    if dist.get_backend() == {"cpu": "nccl", "cuda": "gloo"}[device.type]:
        raise UserError(
            f"This process has already joined a {dist.get_backend()} group, which cannot serve "
            f"train.device={device.type}."
        )
    size = dist.get_world_size()
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if dist.group.WORLD not in _control_groups:
        # The default group can serve if it is gloo and has no short timeout.
        reuse_default = dist.get_backend() == "gloo" and train.timeout_seconds is None
        _control_groups[dist.group.WORLD] = (
            dist.group.WORLD if reuse_default else dist.new_group(timeout=PATIENCE, backend="gloo")
        )
    cores = int(os.environ.get(RANK_CORES, 0)) or max(usable_cores() // local_size, 1)
    torch.set_num_threads(train.threads or min(torch.get_num_threads(), cores))
    world = World(dist.get_rank(), size, local_size, device, cores, _control_groups[dist.group.WORLD])
    check_local_sizes(world.all_gather(local_size), device.type)
    return world


def check_local_sizes(local_sizes: list[int], device_type: str) -> None:
    """Checks that all machines run the same number of ranks, if they use GPUs.

    TorchRec plans by that number, and puts rank r's shards on GPU `r % local size`. A plan for CPUs needs neither.
    """
    fewest = min(local_sizes)
    if device_type == "cuda" and fewest != max(local_sizes):
        raise UserError(
            f"Some machines run {fewest} ranks and others {max(local_sizes)}, but TorchRec needs the same number of "
            f"GPUs on each. Start every machine with --nproc-per-node {fewest}."
        )


def _device(choice: str, local_rank: int) -> torch.device:
    if choice == "cpu" or (choice == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if local_rank >= count:
        hint = " Under Slurm, ask for --gpus-per-node, not --gpus-per-task." if RANK_CORES in os.environ else ""
        raise UserError(
            f"Local rank {local_rank} needs a GPU, but torch sees {count}. Start fewer ranks, or set "
            f"train.device=cpu.{hint}"
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _start_group(device: torch.device, timeout_seconds: float | None) -> None:
    store = None
    rank = 0
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size > 1:
        shared, rank, size = next(dist.rendezvous("env://"))
        prefix = attempt_prefix(shared, rank, size)
        store = dist.PrefixStore(prefix, shared)
        failures.watch(dist.PrefixStore(prefix, shared.clone()), rank)
    loopback = os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost")
    on_one_machine = loopback or size == int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    backend = "nccl" if device.type == "cuda" else "gloo"
    timeout = None if device.type == "cuda" else PATIENCE
    if timeout_seconds is not None:
        timeout = timedelta(seconds=timeout_seconds)
    start_process_group(backend, store, rank, size, on_one_machine, timeout)
    failures.at_normal_exit(end_group)


def end_group() -> None:
    _control_groups.clear()
    if dist.is_initialized():
        dist.destroy_process_group()
