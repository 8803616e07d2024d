"""Who updates the rows behind one FBGEMM module: its fused backward, our vectorized routine, or dynamic stores."""

import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jagline.batches.keys import compiled
from jagline.batches.keys.grouping import factorize, group
from jagline.batches.keys.hashing import unmix
from jagline.configs.tables import TableSpec
from jagline.embeddings import internals
from jagline.embeddings.checkpoint.shard import RECENCY, Shard
from jagline.embeddings.clock import Clock
from jagline.embeddings.copying import to_device
from jagline.embeddings.dynamic.store import DynamicStore
from jagline.embeddings.internals import LocalTable
from jagline.embeddings.optimizers import state_widths, update_rows, weight_dtype
from jagline.embeddings.recency import RecencyLog

_CACHED_VALUES = 1 << 17
_DYNAMIC_WORK = 8  # finding or admitting an ID costs about as much as encoding this many values
# One dynamic table's slots in use, and each requested ID's index among them (-1: no row), or None if they are in order.
_Found = tuple[np.ndarray, np.ndarray | None]


class Kernel:
    """Takes over an FBGEMM module's forward."""

    def __init__(self, module: Any, clock: Clock) -> None:
        self._module = module
        self._clock = clock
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
        context.update = update
        context.clock = clock
        return output.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, None, None]:
        with context.clock.updating():
            context.update(gradients[0])
        return None, None, None, None


class StaticKernel(Kernel):
    """Rows in FBGEMM's memory, updated by its fused backward."""

    def __init__(
        self, module: Any, clock: Clock, tables: Sequence[TableSpec], local_tables: Sequence[LocalTable]
    ) -> None:
        super().__init__(module, clock)
        self._tables = tables
        self._local_tables = local_tables
        self._optimizer = tables[0].optimizer
        weights = module.split_embedding_weights()
        self._width = weights[0].shape[1]
        self._bounds = [0, *accumulate(len(table) for table in weights)]
        self._feature_starts = [self._bounds[table] for table in module.feature_table_map]
        self._recency = RecencyLog(self._bounds[-1], self._feature_starts, module.current_device)
        self._lr_multiplier = 1.0  # as FBGEMM has it
        self._forwards = 0  # as FBGEMM has counted them, for Adam

    def shards(self) -> list[Shard]:
        """Live views. Call `written` after changing them."""
        self._module.flush()  # a UVM cache holds the newest rows
        shards = []
        recency = self._recency.steps()
        for number, (table, local) in enumerate(zip(self._tables, self._local_tables, strict=True)):
            tensors = self._table_tensors(number) | {RECENCY: recency[self._bounds[number] : self._bounds[number + 1]]}
            rows = max(table.rows - local.first_row, 0)
            tensors = {name: tensor[:rows] for name, tensor in tensors.items()}
            shards.append(Shard(table.name, local.first_row, local.first_column, tensors))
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
            clock = self._clock
            self._recency.note(indices, offsets, clock.step)
            if clock.lr_multiplier != self._lr_multiplier:
                self._lr_multiplier = clock.lr_multiplier
                self._module.set_learning_rate(self._optimizer.lr * clock.lr_multiplier)
            if self._optimizer.name == "adam" and self._forwards != clock.step - 1:
                self._forwards = clock.step - 1
                internals.set_adam_step(self._module, clock.step)
        self._forwards += 1
        output: Tensor = self._fbgemm_forward(indices=indices, offsets=offsets, per_sample_weights=weights)
        return output


class VectorizedKernel(StaticKernel):
    """FBGEMM looks rows up, and one sort and a few whole-array operations update them. For CPUs only."""

    def __init__(
        self, module: Any, clock: Clock, tables: Sequence[TableSpec], local_tables: Sequence[LocalTable], pooled: bool
    ) -> None:
        super().__init__(module, clock, tables, local_tables)
        self._pooled = pooled
        self._tensors = {"weight": internals.host_rows(module)}
        for name, width in state_widths(self._optimizer, self._width).items():
            self._tensors[name] = torch.empty(self._bounds[-1], width)  # `initialize` fills it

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
        bounds = offsets.numpy()
        clock = self._clock
        features = len(self._feature_starts)
        per_feature = np.diff(bounds[:: (len(bounds) - 1) // features])
        order, rows, starts = group(indices.numpy() + np.repeat(self._feature_starts, per_feature))
        sources = order
        if self._pooled:
            sources = _gradient_rows(len(bounds) - 1, features)
            lengths = np.diff(bounds)
            sources = (sources if (lengths == 1).all() else np.repeat(sources, lengths)).take(order)
        summed = F.embedding_bag(
            torch.from_numpy(sources),
            gradient.reshape(-1, self._width),
            torch.from_numpy(starts),
            mode="sum",
            per_sample_weights=None if weights is None else weights[torch.from_numpy(order)],
        )
        self._recency.steps().numpy()[rows] = clock.step
        # In runs that fit the cache, so that a row is written back while it is still there.
        run = max(_CACHED_VALUES * torch.get_num_threads() // self._width, 1)
        for some, gradients in zip(torch.from_numpy(rows).split(run), summed.split(run), strict=True):
            update_rows(
                self._optimizer, self._optimizer.lr * clock.lr_multiplier, clock.step, self._tensors, some, gradients
            )


@lru_cache(maxsize=16)
def _gradient_rows(bags: int, features: int) -> np.ndarray:
    """Each bag's row in the gradient. Bags come feature by feature, and the gradient row by row."""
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
        self._tables = tables
        self._stores = stores
        self._rank = np.uint64(rank)
        self._ranks = np.uint64(ranks)
        # A job large enough for Numba loads it here, and not inside a step while other ranks wait.
        stores[0].slots(np.empty(0, np.uint64), clock.step, training=False)

    def _look_up(self, indices: Tensor, offsets: Tensor, weights: Tensor | None, training: bool) -> Tensor:
        table_offsets = offsets[:: (len(offsets) - 1) // len(self._stores)]
        # The stores find rows on the host, so this copy is a step's one wait for the device.
        keys, bounds = np.split(torch.cat([indices, table_offsets]).cpu().numpy(), [len(indices)])
        ids = unmix(keys.view(np.uint64) * self._ranks + self._rank)
        compiled.count_work(_DYNAMIC_WORK * len(ids))
        found = [
            self._find(store, ids[start:stop], training)
            for store, (start, stop) in zip(self._stores, pairwise(bounds), strict=True)
        ]
        counts = [len(slots) for slots, _ in found]
        device = indices.device
        # One transfer to the device for all tables.
        slots = to_device(torch.from_numpy(np.concatenate([slots for slots, _ in found])), device).split(counts)
        rows = torch.empty(sum(counts) + 1, self._tables[0].width, dtype=weight_dtype(self._tables[0]), device=device)
        for store, some, part in zip(self._stores, slots, rows[:-1].split(counts), strict=True):
            torch.index_select(store.tensors["weight"], 0, some, out=part)
        if all(inverse is None for _, inverse in found):
            inverse = None
            output = rows[:-1].float()
        else:
            rows[-1] = 0  # for the IDs that have no row
            inverse = to_device(torch.from_numpy(_joint_inverse(found)), device)
            output = rows.index_select(0, inverse).float()
        return (
            self._on_backward(output, lambda gradient: self._update(slots, inverse, gradient)) if training else output
        )

    def _find(self, store: DynamicStore, ids: np.ndarray, training: bool) -> _Found:
        inverse = None
        if self._ranks > 1:  # each rank sends an ID once, but several may send the same one
            ids, inverse = factorize(ids)
        slots = store.slots(ids, self._clock.step, training)
        if slots.min(initial=0) >= 0:
            return slots, inverse
        held = slots >= 0
        numbers = np.where(held, np.cumsum(held) - 1, -1)
        return slots[held], numbers if inverse is None else numbers[inverse]

    def _update(self, slots: Sequence[Tensor], inverse: Tensor | None, gradient: Tensor) -> None:
        clock = self._clock
        counts = [some.shape[0] for some in slots]
        if inverse is not None:
            gradient = gradient.new_zeros(sum(counts) + 1, gradient.shape[1]).index_add_(0, inverse, gradient)[:-1]
        for table, store, some, summed in zip(self._tables, self._stores, slots, gradient.split(counts), strict=True):
            lr = table.optimizer.lr * clock.lr_multiplier
            update_rows(table.optimizer, lr, clock.step, store.tensors, some, summed, table.weight_bound)


def _joint_inverse(found: Sequence[_Found]) -> np.ndarray:
    """Each requested ID's index among the slots of all tables, or one past them if it has no row."""
    starts = [0, *accumulate(len(slots) for slots, _ in found)]
    return np.concatenate(
        [
            np.arange(start, stop) if inverse is None else np.where(inverse < 0, starts[-1], inverse + start)
            for (_, inverse), (start, stop) in zip(found, pairwise(starts), strict=True)
        ]
    )
