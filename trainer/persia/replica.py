"""The dense model on several ranks."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.algorithms.model_averaging.utils import average_parameters
from torch.nn.parallel import DistributedDataParallel


class Replica(DistributedDataParallel):
    """A DistributedDataParallel that hooks into the loss instead of the forward pass.

    Calling the model therefore never waits for another rank, and a rank with no batch can join a step with a loss of
    zero.
    """

    def __init__(self, model: nn.Module, group: Any) -> None:
        super().__init__(model, process_group=group, find_unused_parameters=True, forward_sync_buffers=False)
        self._averager: PeriodicModelAverager | None = None
        self._drifted = False

    def compress(self) -> None:
        self.register_comm_hook(self.process_group, default_hooks.fp16_compress_hook)

    def step_locally(self, period: int, warmup_steps: int) -> None:
        """After the warm-up, each rank follows its own gradients, and the models are averaged every `period` steps."""
        state = post_localSGD_hook.PostLocalSGDState(self.process_group, None, warmup_steps, False)
        self.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
        # PyTorch warns of a period of 1, which is Bagua's default.
        with warnings.catch_warnings(action="ignore"):
            self._averager = PeriodicModelAverager(period, warmup_steps, self.process_group)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def synchronized(self, loss: Tensor | None) -> Tensor:
        """Returns the same loss, whose backward also reduces the gradients over the ranks."""
        # DDP starts reducing at the first gradient, so there must be one.
        zero = self._trainable_parameters()[0].flatten()[:0].sum()
        # DDP's forward prepares the reduction. With an identity in place of the model, it does nothing else.
        model = self.module
        self.module = nn.Identity()
        try:
            attached: Tensor = super().forward(zero if loss is None else loss + zero)
        finally:
            self.module = model
        return attached

    def stepped(self, active: Sequence[int]) -> None:
        """Brings the ranks' models into step after the optimizer's step. `active` are the ranks that had a batch."""
        if self._averager is not None:
            self._averager.average_parameters(self._trainable_parameters())
            self._drifted = True
        self._copy_from(active[0], self.module.buffers())
        # The scripts of the idle ranks have not stepped their schedulers, so their updates may differ.
        if len(active) < self.process_group.size():
            self.average_parameters()
            self._copy_from(active[0], self._trainable_parameters())

    def average_parameters(self) -> None:
        """Leaves every rank with the same model."""
        if self._drifted:
            average_parameters(iter(self._trainable_parameters()), self.process_group)
            self._drifted = False

    def _trainable_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]

    @torch.no_grad()
    def _copy_from(self, rank: int, tensors: Iterable[Tensor]) -> None:
        by_type: dict[torch.dtype, list[Tensor]] = {}
        for tensor in tensors:
            by_type.setdefault(tensor.dtype, []).append(tensor)
        for group in by_type.values():
            flat = torch.cat([tensor.flatten() for tensor in group])
            dist.broadcast(flat.view(torch.uint8), rank, self.process_group)
            for tensor, values in zip(group, flat.split([tensor.numel() for tensor in group]), strict=True):
                tensor.copy_(values.view_as(tensor))
