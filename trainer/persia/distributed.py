"""Options for how the ranks meet, and how their dense models stay in step."""

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from jagline.configs.common.errors import UserError, suggestion
from jagline.trainer.persia.ranks import DEFAULT_PORT, join
from jagline.trainer.persia.replica import Replica

_COMPRESSED = ("bytegrad", "qadam")
_AVERAGING_PERIODS = {"decentralized": 1, "low_precision_decentralized": 1, "async": 4}


class DistributedBaseOption(ABC):
    """The base class of `TrainCtx`'s `distributed_option`.

    Args:
        master_port: Rank 0's port. A launcher's `MASTER_PORT` overrides it.
        master_addr: Rank 0's address, by default 127.0.0.1. A launcher's `MASTER_ADDR` overrides it.
    """

    def __init__(self, master_port: int = DEFAULT_PORT, master_addr: str | None = None) -> None:
        self.master_port = master_port
        self.master_addr = master_addr

    @abstractmethod
    def convert2distributed_model(
        self,
        model: nn.Module,
        world_size: int,
        rank_id: int,
        device_id: int | None = None,
        master_addr: str | None = None,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> tuple[nn.Module, Any]:
        """Joins the process group, and returns the model and the optimizer to train with."""

    def init_with_env_file(self) -> bool:
        """Returns whether the ranks meet through a file instead of over TCP."""
        return False


class _ReplicaOption(DistributedBaseOption):
    backend = "nccl"

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(options.pop("master_port", DEFAULT_PORT), options.pop("master_addr", None))
        self.options = options

    def convert2distributed_model(
        self,
        model: nn.Module,
        world_size: int,
        rank_id: int,
        device_id: int | None = None,
        master_addr: str | None = None,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> tuple[nn.Module, Any]:
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise UserError("The model is already wrapped in DDP, which TrainCtx does itself. Pass model.module.")
        backend = self.backend if any(parameter.is_cuda for parameter in model.parameters()) else "gloo"
        file = str(self.options["sync_file"]) if self.init_with_env_file() else None
        join(backend, self.master_addr or master_addr, self.master_port, file)
        replica = Replica(model, dist.new_group(backend=backend))
        self._adjust(replica)
        return replica, optimizer

    def _adjust(self, replica: Replica) -> None:
        pass


class DDPOption(_ReplicaOption):
    """Keeps the dense models in step with PyTorch's DistributedDataParallel.

    Args:
        initialization_method: How the ranks meet: `tcp` or `file`.
        backend: `nccl` or `gloo`. A model on the CPU always uses gloo.
        **options: `master_addr` and `master_port`; or, for `file`, `sync_file`, a new file that every rank can reach.
    """

    def __init__(self, initialization_method: str = "tcp", backend: str = "nccl", **options: Any) -> None:
        super().__init__(options)
        self.initialization_method = _choice("initialization_method", initialization_method, "tcp", "file")
        self.backend = _choice("backend", backend, "nccl", "gloo")

    def convert2distributed_model(self, *args: Any, **kwargs: Any) -> tuple[nn.Module, Any]:
        if self.init_with_env_file() and not self.options.get("sync_file"):
            raise UserError("DDPOption('file') needs sync_file=, the path of a new file that every rank can reach.")
        return super().convert2distributed_model(*args, **kwargs)

    def init_with_env_file(self) -> bool:
        return self.initialization_method == "file"


class BaguaDistributedOption(_ReplicaOption):
    """Stands in for one of Bagua's algorithms with the nearest that PyTorch has.

    Args:
        algorithm: `gradient_allreduce` is DDP. `bytegrad` and `qadam` are DDP with float16 gradients. `decentralized`,
            `low_precision_decentralized` and `async` are post-local SGD.
        **options: Post-local SGD uses `communication_interval` and `warmup_steps`. Bagua's other options are ignored.
    """

    def __init__(self, algorithm: str, **options: Any) -> None:
        super().__init__(options)
        self.algorithm = _choice("algorithm", algorithm, "gradient_allreduce", *_COMPRESSED, *_AVERAGING_PERIODS)

    def _adjust(self, replica: Replica) -> None:
        if self.algorithm in _COMPRESSED:
            replica.compress()
        elif self.algorithm in _AVERAGING_PERIODS:
            period = self.options.get("communication_interval", _AVERAGING_PERIODS[self.algorithm])
            replica.step_locally(period, self.options.get("warmup_steps", 0))


def get_default_distributed_option(device_id: int | None = None) -> DDPOption:
    """Returns a `DDPOption` with nccl if `device_id` names a GPU, and else with gloo."""
    return DDPOption(backend="gloo" if device_id is None else "nccl")


def _choice(argument: str, value: str, *choices: str) -> str:
    if value not in choices:
        raise UserError(f"There is no {argument} {value!r}. {suggestion(str(value), choices)}")
    return value
