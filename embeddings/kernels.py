"""Who updates the rows behind one FBGEMM module: its fused backward, our vectorized routine, or dynamic stores."""

import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jagline.configs.common.grouping import group
from jagline.configs.common.hashing import unmix
from jagline.configs.tables import TableSpec
from jagline.embeddings import internals
from jagline.embeddings.checkpoint.shard import RECENCY, Shard
from jagline.embeddings.clock import Clock
from jagline.embeddings.dynamic.store import DynamicStore
from jagline.embeddings.internals import LocalTable
from jagline.embeddings.optimizers import state_widths, update_rows

_CACHED_VALUES = 1 << 16


class Kernel:
    """Takes over an FBGEMM module's forward."""

    def __init__(self, module: Any, clock: Clock) -> None:
        self._module, self._clock = module, clock
        self._fbgemm_forward = module.forward
        module.forward = self._forward

    def _forward(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        start = time.perf_counter()
        output = self._look_up(indices, offsets, per_sample_weights, self._module.training and torch.is_grad_enabled())
        self._clock.lookup_seconds += time.perf_counter() - start
        return output

    def _look_up(self, indices: Tensor, offsets: Tensor, weights: Tensor | None, training: bool) -> Tensor:
        raise NotImplementedError

    def _on_backward(self, output: Tensor, update: Callable[[Tensor], None]) -> Tensor:
        return _Update.apply(_ANCHOR, output, update, self._clock)  # type: ignore[no-any-return, no-untyped-call]


_ANCHOR = torch.empty(0, requires_grad=True)


class _Update(torch.autograd.Function):
    """Hands the output's gradient to a function, inside backward, just where a fused update happens."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, output: Tensor, update: Callable[[Tensor], None], clock: Clock) -> Tensor:
        context.update, context.clock = update, clock
        return output.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, None, None]:
        with context.clock.updating():
            context.update(gradients[0])
        return None, None, None, None


class StaticKernel(Kernel):
    """Rows in FBGEMM's memory, updated by its fused backward."""

    def __init__(self, module: Any, clock: Clock, tables: Sequence[TableSpec], places: Sequence[LocalTable]) -> None:
        super().__init__(module, clock)
        self._tables, self._places, self._optimizer = tables, places, tables[0].optimizer
        weights = module.split_embedding_weights()
        self._width = weights[0].shape[1]
        self._bounds = [0, *accumulate(len(table) for table in weights)]
        device = module.current_device
        self._feature_starts = torch.tensor([self._bounds[table] for table in module.feature_table_map], device=device)
        self._recency = torch.zeros(self._bounds[-1], dtype=torch.int32, device=device)

    def shards(self) -> list[Shard]:
        """Live views. Call `written` after changing them."""
        self._module.flush()  # a UVM cache holds the newest rows
        shards = []
        for number, (table, place) in enumerate(zip(self._tables, self._places, strict=True)):
            tensors = self._table_tensors(number) | {
                RECENCY: self._recency[self._bounds[number] : self._bounds[number + 1]]
            }
            rows = max(table.rows - place.first_row, 0)
            tensors = {name: tensor[:rows] for name, tensor in tensors.items()}
            shards.append(Shard(table.name, place.first_row, place.first_column, tensors))
        return shards

    def written(self) -> None:
        self._module.reset_cache_states()

    def _table_tensors(self, number: int) -> dict[str, Tensor]:
        tensors = {"weight": self._module.split_embedding_weights()[number].data}
        if widths := state_widths(self._optimizer, self._width):
            states = self._module.split_optimizer_states()[number]
            tensors |= {
                name: state.view(-1, width) for (name, width), state in zip(widths.items(), states, strict=True)
            }
        return tensors

    def _look_up(self, indices: Tensor, offsets: Tensor, weights: Tensor | None, training: bool) -> Tensor:
        if training:
            per_feature = offsets[:: (len(offsets) - 1) // len(self._feature_starts)].diff()
            rows = indices + self._feature_starts.repeat_interleave(per_feature, output_size=len(indices))
            self._recency.index_fill_(0, rows, self._clock.step)
            self._module.set_learning_rate(self._optimizer.lr * self._clock.lr_multiplier)
            if self._optimizer.name == "adam":
                internals.set_adam_step(self._module, self._clock.step)
        output: Tensor = self._fbgemm_forward(indices=indices, offsets=offsets, per_sample_weights=weights)
        return output


class VectorizedKernel(StaticKernel):
    """FBGEMM looks rows up, and one sort and a few whole-array operations update them. For CPUs only."""

    def __init__(
        self, module: Any, clock: Clock, tables: Sequence[TableSpec], places: Sequence[LocalTable], pooled: bool
    ) -> None:
        super().__init__(module, clock, tables, places)
        self._pooled = pooled
        self._tensors = {"weight": internals.host_rows(module)}
        for name, width in state_widths(self._optimizer, self._width).items():
            self._tensors[name] = torch.zeros(self._bounds[-1], width)

    def _table_tensors(self, number: int) -> dict[str, Tensor]:
        return {name: tensor[self._bounds[number] : self._bounds[number + 1]] for name, tensor in self._tensors.items()}

    def _look_up(self, indices: Tensor, offsets: Tensor, weights: Tensor | None, training: bool) -> Tensor:
        with torch.no_grad():
            output: Tensor = self._fbgemm_forward(indices=indices, offsets=offsets, per_sample_weights=weights)
        if not training:
            return output
        return self._on_backward(output, lambda gradient: self._update(indices, offsets, weights, gradient))

    def _update(self, indices: Tensor, offsets: Tensor, weights: Tensor | None, gradient: Tensor) -> None:
        if not len(indices):
            return
        bounds, clock, features = offsets.numpy(), self._clock, len(self._feature_starts)
        per_feature = np.diff(bounds[:: (len(bounds) - 1) // features])
        order, rows, starts = group(indices.numpy() + np.repeat(self._feature_starts.numpy(), per_feature))
        sources = order
        if self._pooled:
            sources, lengths = _gradient_rows(len(bounds) - 1, features), np.diff(bounds)
            sources = (sources if (lengths == 1).all() else np.repeat(sources, lengths)).take(order)
        summed = F.embedding_bag(
            torch.from_numpy(sources),
            gradient.reshape(-1, self._width),
            torch.from_numpy(starts),
            mode="sum",
            per_sample_weights=None if weights is None else weights[torch.from_numpy(order)],
        )
        self._recency.numpy()[rows] = clock.step
        # In runs that fit the cache, so that a row is written back while it is still there.
        run = max(_CACHED_VALUES * torch.get_num_threads() // self._width, 1)
        for some, gradients in zip(torch.from_numpy(rows).split(run), summed.split(run), strict=True):
            update_rows(
                self._optimizer, self._optimizer.lr * clock.lr_multiplier, clock.step, self._tensors, some, gradients
            )


@lru_cache(maxsize=16)
def _gradient_rows(bags: int, features: int) -> np.ndarray:
    """Each bag's place in the gradient. Bags come feature by feature, and the gradient row by row."""
    return np.arange(bags).reshape(-1, features).T.ravel()


class DynamicKernel(Kernel):
    """TorchRec routes keys and rows between the ranks; the rows themselves live in this rank's stores."""

    def __init__(
        self,
        module: Any,
        clock: Clock,
        tables: Sequence[TableSpec],
        stores: Sequence[DynamicStore],
        rank: int,
        ranks: int,
    ) -> None:
        super().__init__(module, clock)
        self._tables, self._stores, self._rank, self._ranks = tables, stores, np.uint64(rank), np.uint64(ranks)

    def _look_up(self, indices: Tensor, offsets: Tensor, weights: Tensor | None, training: bool) -> Tensor:
        ids = unmix(indices.cpu().numpy().view(np.uint64) * self._ranks + self._rank)
        bounds = offsets[:: (len(offsets) - 1) // len(self._stores)].tolist()
        output = torch.zeros(len(ids), self._tables[0].width, device=indices.device)
        uses = []
        for store, start, stop in zip(self._stores, bounds, bounds[1:], strict=False):
            # Each rank sends an ID once, but several may send the same one.
            distinct, inverse = (
                np.unique(ids[start:stop], return_inverse=True)
                if self._ranks > 1
                else (ids[start:stop], np.arange(stop - start))
            )
            slots = store.slots(distinct, self._clock.step, training)
            found = slots >= 0
            served = np.flatnonzero(found[inverse])
            held, places, groups = (
                torch.from_numpy(array).to(indices.device)
                for array in (slots[found], served + start, (np.cumsum(found) - 1)[inverse[served]])
            )
            output.index_copy_(0, places, store.tensors["weight"].index_select(0, held[groups]))
            uses.append((held, places, groups))
        return self._on_backward(output, lambda gradient: self._update(uses, gradient)) if training else output

    def _update(self, uses: Sequence[tuple[Tensor, Tensor, Tensor]], gradient: Tensor) -> None:
        clock = self._clock
        for table, store, (slots, places, groups) in zip(self._tables, self._stores, uses, strict=True):
            summed = gradient.index_select(0, places)
            if self._ranks > 1:
                summed = summed.new_zeros(len(slots), table.width).index_add_(0, groups, summed)
            lr = table.optimizer.lr * clock.lr_multiplier
            update_rows(table.optimizer, lr, clock.step, store.tensors, slots, summed, table.weight_bound)
