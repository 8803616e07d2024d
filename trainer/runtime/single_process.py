"""A device and a world for a command that needs no process group."""

import os

import torch

from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.run import TrainConfig
from jagline.trainer.runtime.distributed import World, join
from jagline.trainer.runtime.machine import usable_cores
from jagline.trainer.runtime.slurm import take_rank_from_slurm

_DEVICES = ("auto", "cpu", "cuda")


def device_named(choice: str) -> torch.device:
    """Returns the device for `auto`, `cpu` or `cuda`. `auto` is the current GPU if there is one, and else the CPU."""
    if choice not in _DEVICES:
        raise UserError(f"There is no device {choice!r}. {suggestion(choice, _DEVICES)}")
    if choice == "cpu" or (choice == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError("The device cuda was asked for, but torch sees no GPU. Choose cpu or auto.")
    return torch.device("cuda", torch.cuda.current_device())


def alone(device: torch.device | None = None) -> World:
    """Returns a world of only this process, even if it is one rank of a job."""
    return World(0, 1, 1, device or torch.device("cpu"), usable_cores(), None)


def join_if_launched(train: TrainConfig) -> World:
    """Returns the world of the ranks that torchrun or srun has started, or else of this process alone."""
    take_rank_from_slurm()
    if os.environ.get("WORLD_SIZE", "1") != "1" or torch.distributed.is_initialized():
        return join(train)
    return alone(device_named(train.device))
