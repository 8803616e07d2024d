"""Batch norm over the real rows of all ranks, so that neither padding nor the world size changes it."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn


class SyncBatchNorm(nn.BatchNorm1d):
    # This is false on a rank whose only row is padding. It still has to join the collectives.
    rows_are_real = True

    def forward(self, input: Tensor) -> Tensor:
        if not self.training and self.track_running_stats:
            return super().forward(input)
        if not self.training or (dist.get_world_size() == 1 and input.numel() > self.num_features):
            return F.batch_norm(
                input, self.running_mean, self.running_var, self.weight, self.bias, True, self._count_batch(), self.eps
            )
        values = input.float().movedim(1, -1)
        flat = values.reshape(-1, self.num_features)[: None if self.rows_are_real else 0]
        count = flat.new_full((1,), len(flat), dtype=torch.float64)
        sums = _SumOverRanks.apply(torch.cat([flat.sum(0, dtype=torch.float64), flat.double().square().sum(0), count]))
        count = sums[-1].detach().clamp(min=1)
        mean, squares = (sums[:-1] / count).chunk(2)
        variance = (squares - mean.square()).clamp(min=0)
        if self.running_mean is not None and self.running_var is not None:
            with torch.no_grad():
                share = (self._count_batch() * (count > 1)).float()  # One row has no variance to learn from.
                self.running_mean.lerp_(mean.float(), share)
                self.running_var.lerp_((variance * count / (count - 1).clamp(min=1)).float(), share)
        output = (values - mean.float()) * torch.rsqrt(variance.float() + self.eps)
        if self.affine:
            output = output * self.weight + self.bias
        return output.movedim(-1, 1).to(input.dtype)

    def _count_batch(self) -> float:
        """Counts this batch, and returns its weight in the running statistics."""
        if self.num_batches_tracked is None or not self.training:
            return 0.0
        self.num_batches_tracked += 1
        return 1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        total = values.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _SumOverRanks.forward(context, gradients[0])


def convert_sync_batch_norm(head: nn.Module) -> list[SyncBatchNorm]:
    """Turns the head's `nn.BatchNorm1d` layers into synchronized ones, in place. Their stored state stays the same."""
    for module in head.modules():
        if type(module) is nn.BatchNorm1d:
            module.__class__ = SyncBatchNorm
    return [module for module in head.modules() if isinstance(module, SyncBatchNorm)]
