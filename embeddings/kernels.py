"""The three ways to look up and update the rows behind an FBGEMM module.

`StaticKernel` uses FBGEMM's fused backward, `VectorizedKernel` our own update for CPUs, and `DynamicKernel` dynamic
stores.
"""

import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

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

# About this many values per thread fit in the CPU's cache.
_CACHED_VALUES = 1 << 17
_DYNAMIC_WORK = 8  # Finding or admitting an ID costs about as much as encoding this many values.


class _Slots(NamedTuple):
    """Where the requested IDs of one dynamic table have their rows."""

    slots: np.ndarray  # distinct
    # This is each ID's index in `slots`, or -1 if it has no row. It is None if `slots` lines up with the IDs.
    inverse: np.ndarray | None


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


# Autograd calls a function's backward only if one of its inputs requires a gradient.
_ANCHOR = torch.empty(0, requires_grad=True)


class _Update(torch.autograd.Function):
    """Passes the output's gradient to a function during backward, at the point where a fused update would happen."""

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
    """Keeps the rows in FBGEMM's memory, where its fused backward updates them."""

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
        self._lr_multiplier = 1.0  # the multiplier that FBGEMM's learning rate currently has
        self._forwards = 0  # FBGEMM's count of forward calls, which it uses as Adam's step

    def shards(self) -> list[Shard]:
        """Returns live views of this rank's rows. Call `written` after changing them."""
        self._module.flush()  # A UVM cache may hold newer rows than the table.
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
    """Lets FBGEMM look rows up, and updates them with one sort and a few whole-array operations.

    It is for CPUs only.
    """

    def __init__(
        self, module: Any, clock: Clock, tables: Sequence[TableSpec], local_tables: Sequence[LocalTable], pooled: bool
    ) -> None:
        super().__init__(module, clock, tables, local_tables)
        self._pooled = pooled
        self._tensors = {"weight": internals.host_rows(module)}
        for name, width in state_widths(self._optimizer, self._width).items():
            self._tensors[name] = torch.empty(self._bounds[-1], width)  # `initialize` fills it.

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
        gradient_rows = order
        if self._pooled:
            gradient_rows = _gradient_rows(len(bounds) - 1, features)
            lengths = np.diff(bounds)
            gradient_rows = (gradient_rows if (lengths == 1).all() else np.repeat(gradient_rows, lengths)).take(order)
        summed = F.embedding_bag(
            torch.from_numpy(gradient_rows),
            gradient.reshape(-1, self._width),
            torch.from_numpy(starts),
            mode="sum",
            per_sample_weights=None if weights is None else weights[torch.from_numpy(order)],
        )
        self._recency.steps().numpy()[rows] = clock.step
        # Rows are updated in chunks that fit the cache, so that each is written back while it is still there.
        rows_per_chunk = max(_CACHED_VALUES * torch.get_num_threads() // self._width, 1)
        for chunk, gradients in zip(
            torch.from_numpy(rows).split(rows_per_chunk), summed.split(rows_per_chunk), strict=True
        ):
            update_rows(
                self._optimizer, self._optimizer.lr * clock.lr_multiplier, clock.step, self._tensors, chunk, gradients
            )


@lru_cache(maxsize=16)
def _gradient_rows(bags: int, features: int) -> np.ndarray:
    """Returns each bag's row in the gradient.

    Bags are ordered feature by feature, but the gradient sample by sample.
    """
    return np.arange(bags).reshape(-1, features).T.ravel()


class DynamicKernel(Kernel):
    """Lets TorchRec route keys and rows between the ranks, and keeps the rows themselves in this rank's stores."""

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
        # If the job uses Numba, this loads it now, and not inside a step while other ranks wait.
        stores[0].slots(np.empty(0, np.uint64), clock.step, training=False)

    def _look_up(self, indices: Tensor, offsets: Tensor, weights: Tensor | None, training: bool) -> Tensor:
        table_offsets = offsets[:: (len(offsets) - 1) // len(self._stores)]
        # The stores find rows on the host, so this copy is a step's one wait for the device.
        keys, bounds = np.split(torch.cat([indices, table_offsets]).cpu().numpy(), [len(indices)])
        # TorchRec has sent the key `mix(id)` to rank `key % ranks`, as `key // ranks`. This recovers the ID.
        ids = unmix(keys.view(np.uint64) * self._ranks + self._rank)
        compiled.count_work(_DYNAMIC_WORK * len(ids))
        per_table = [
            self._find(store, ids[start:stop], training)
            for store, (start, stop) in zip(self._stores, pairwise(bounds), strict=True)
        ]
        counts = [len(slots) for slots, _ in per_table]
        device = indices.device
        # All tables share one transfer to the device.
        slots = to_device(torch.from_numpy(np.concatenate([slots for slots, _ in per_table])), device).split(counts)
        rows = torch.empty(sum(counts) + 1, self._tables[0].width, dtype=weight_dtype(self._tables[0]), device=device)
        for store, table_slots, part in zip(self._stores, slots, rows[:-1].split(counts), strict=True):
            torch.index_select(store.tensors["weight"], 0, table_slots, out=part)
        if all(inverse is None for _, inverse in per_table):
            inverse = None
            output = rows[:-1].float()
        else:
            rows[-1] = 0  # IDs without a row read this one.
            inverse = to_device(torch.from_numpy(_joint_inverse(per_table)), device)
            output = rows.index_select(0, inverse).float()
        if not training:
            return output
        return self._on_backward(output, lambda gradient: self._update(slots, inverse, gradient))

    def _find(self, store: DynamicStore, ids: np.ndarray, training: bool) -> _Slots:
        inverse = None
        if self._ranks > 1:  # Each rank sends an ID only once, but several ranks may send the same ID.
            ids, inverse = factorize(ids)
        slots = store.slots(ids, self._clock.step, training)
        if slots.min(initial=0) >= 0:
            return _Slots(slots, inverse)
        has_row = slots >= 0
        indices = np.where(has_row, np.cumsum(has_row) - 1, -1)
        return _Slots(slots[has_row], indices if inverse is None else indices[inverse])

    def _update(self, slots: Sequence[Tensor], inverse: Tensor | None, gradient: Tensor) -> None:
        clock = self._clock
        counts = [table_slots.shape[0] for table_slots in slots]
        if inverse is not None:
            gradient = gradient.new_zeros(sum(counts) + 1, gradient.shape[1]).index_add_(0, inverse, gradient)[:-1]
        for table, store, table_slots, summed in zip(
            self._tables, self._stores, slots, gradient.split(counts), strict=True
        ):
            lr = table.optimizer.lr * clock.lr_multiplier
            update_rows(table.optimizer, lr, clock.step, store.tensors, table_slots, summed, table.weight_bound)


def _joint_inverse(per_table: Sequence[_Slots]) -> np.ndarray:
    """Returns each requested ID's index among the slots of all tables, or the index after the last if it has no row."""
    starts = [0, *accumulate(len(slots) for slots, _ in per_table)]
    return np.concatenate(
        [
            np.arange(start, stop) if inverse is None else np.where(inverse < 0, starts[-1], inverse + start)
            for (_, inverse), (start, stop) in zip(per_table, pairwise(starts), strict=True)
        ]
    )
