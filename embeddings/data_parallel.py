"""Data-parallel tables. Every rank has a copy, in one dense parameter whose gradient DDP averages.

TorchRec's data-parallel kernel cannot serve sequences on a CPU, and comes with no optimizer. This module follows the
formulas of the fused optimizers, and can also apply an L2 penalty to a whole table.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor

from jagline.configs.tables import TableSpec
from jagline.embeddings.checkpoint.shard import RECENCY, Shard
from jagline.embeddings.clock import Clock
from jagline.embeddings.optimizers import state_widths, update_in_place


class DataParallelTables(nn.Module):
    def __init__(self, tables: Sequence[TableSpec]) -> None:
        super().__init__()
        self.tables = list(tables)
        self._bounds = [0, *accumulate(table.rows for table in tables)]
        self.weight = nn.Parameter(torch.empty(self._bounds[-1], tables[0].width, device="meta"))

    def allocate(self, clock: Clock, device: torch.device) -> None:
        self.weight = nn.Parameter(torch.zeros(self.weight.shape, device=device))
        rows, width = self.weight.shape
        widths = state_widths(self.tables[0].optimizer, width)
        self._clock = clock
        self._starts = torch.tensor(self._bounds[:-1], device=device)
        self._state = {name: torch.zeros(rows, size, device=device) for name, size in widths.items()}
        self._recency = torch.zeros(rows, dtype=torch.int32, device=device)

    def forward(self, ids: KeyedJaggedTensor) -> Tensor:
        per_bag = self._starts.repeat_interleave(ids.stride())
        rows = ids.values() + per_bag.repeat_interleave(ids.lengths(), output_size=len(ids.values()))
        if self.training and torch.is_grad_enabled():
            self._recency.index_fill_(0, rows, self._clock.step)
        return self.weight.index_select(0, rows)

    @torch.no_grad()
    def update(self) -> None:
        """Applies the gradient that backward left. Every rank must call it."""
        gradient = self.weight.grad
        table = self.tables[0]
        clock = self._clock
        if gradient is None:
            return
        tensors = {"weight": self.weight.data, **self._state}
        if table.l2_whole_table:
            gradient.add_(self.weight, alpha=table.l2)
        touched = None
        if table.optimizer.name == "adam" and not table.l2_whole_table:
            self.share_recency()
            touched = (self._recency == clock.step)[:, None].float()
        update_in_place(
            table.optimizer, table.optimizer.lr * clock.lr_multiplier, clock.step, tensors, gradient, touched
        )
        self.weight.grad = None

    def share_recency(self) -> None:
        """Gives every rank the latest step at which any rank used each row."""
        if dist.get_world_size() > 1:
            dist.all_reduce(self._recency, dist.ReduceOp.MAX)

    def shards(self) -> list[Shard]:
        tensors = {"weight": self.weight.data, **self._state, RECENCY: self._recency}
        return [
            Shard(table.name, 0, 0, {name: tensor[start : start + table.rows] for name, tensor in tensors.items()})
            for table, start in zip(self.tables, self._bounds, strict=False)
        ]
