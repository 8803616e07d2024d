"""One rank's share of a dynamic table. Any uint64 ID gets a row, and the least recently used rows are evicted."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from jagline.batches.keys import compiled
from jagline.batches.keys.hashing import GOLDEN, mix, salted, uniform
from jagline.configs.common.errors import UserError
from jagline.configs.tables import TableSpec
from jagline.embeddings.copying import to_device
from jagline.embeddings.dynamic.id_map import IdMap
from jagline.embeddings.dynamic.recency import Recency, by_age
from jagline.embeddings.optimizers import initial_state, put_rows, state_widths, weight_dtype

_FIRST_ROWS = 256
# Rows that were never used take no memory on the host. So, to copy less, a store there grows fourfold while it is below
# this size, and reserves all of this size once it fills a huge page.
_SMALL_BYTES = 256 << 20
_HUGE_PAGE_BYTES = 2 << 20


class DynamicStore:
    """Holds rows and their optimizer state by ID. It is not thread-safe.

    A slot is an index into `tensors`, and stays with its ID until that is evicted or drained. Which IDs hold rows
    depends only on the calls made, never on slot numbers. Growth replaces the values of `tensors`, so read them after
    `slots` or `load`, not before.
    """

    def __init__(self, spec: TableSpec, capacity: int, seed: int, device: torch.device) -> None:
        self.spec = spec
        self.capacity = capacity
        self.seed = seed
        self.device = device
        self.counters = {"lookups": 0, "hits": 0, "admitted": 0, "evicted": 0}
        self.tensors: dict[str, Tensor] = {}
        self._widths = {"weight": spec.width, **state_widths(spec.optimizer, spec.width)}
        self._removed: list[np.ndarray] | None = None
        self._start_empty()

    def __len__(self) -> int:
        return len(self._map)

    def slots(self, ids: np.ndarray, step: int, training: bool) -> np.ndarray:
        """Returns the slot of each of the distinct uint64 `ids`, or -1 if it has no row.

        New IDs are admitted only in `training`. If one call has more IDs than the capacity, those that hold a row keep
        it, and the largest new IDs get the rest.
        """
        if ids.dtype != np.uint64:
            raise TypeError(f"A dynamic table takes uint64 IDs, not {ids.dtype}.")
        slots = self._map.find(ids)
        if not training:
            return slots
        unseen = (slots < 0).nonzero()[0]
        hits = slots[slots >= 0] if len(unseen) else slots
        self._recency.touch(hits, step)
        self.counters["lookups"] += len(ids)
        self.counters["hits"] += len(hits)
        if self.spec.admit_probability < 1:
            # The bits are inverted so that the draw is independent of the ID's initial weights.
            unseen = unseen[uniform(~salted(ids[unseen], self.seed), step) < self.spec.admit_probability]
        surplus = len(hits) + len(unseen) - self.capacity
        if surplus > 0:
            unseen = unseen[np.argsort(ids[unseen])[surplus:]]
        if len(unseen):
            admitted = ids[unseen]
            evicted = self._recency.oldest(max(0, len(self) + len(admitted) - self.capacity), spared=hits)
            taken = self._admit(admitted, step, evicted)
            slots[unseen] = taken
            self._write(taken, {"weight": self._first_weights(admitted)})
            self.counters["admitted"] += len(admitted)
            self.counters["evicted"] += len(evicted)
        return slots

    def chunks(self, rows: int = 65536, since_step: int = 0) -> Iterator[dict[str, Tensor]]:
        """Yields CPU copies of the rows last used at `since_step` or later, least recent first.

        Each chunk has "ids" (as int64 bits), "recency" (the step of last use), "weight" and the optimizer's state.
        """
        return map(self._read, self._slots_in_chunks(rows, since_step))

    def live_tensors(self) -> dict[str, Tensor]:
        """Returns the tensors that a chunk has, indexed by slot and not copied."""
        ids = torch.from_numpy(self._recency.ids.view(np.int64))
        steps = torch.from_numpy(self._recency.steps)
        return {"ids": ids, "recency": steps, **self.tensors}

    def used_since(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the IDs last used at `step` or later, least recent first, and their slots."""
        slots = self._recency.since(step)
        return self._recency.ids[slots], slots

    def drain(self, rows: int = 65536) -> Iterator[dict[str, Tensor]]:
        """Works like `chunks`, and removes the rows that it yields."""
        for slots in self._slots_in_chunks(rows, 0):
            chunk = self._read(slots)
            self._forget(slots)
            self._recency.release(slots)
            self._free.append(slots)
            yield chunk

    def load(self, chunk: Mapping[str, Tensor]) -> None:
        """Inserts or overwrites a chunk's rows. Optimizer state that it lacks starts fresh.

        If the rows exceed the capacity, the most recent ones stay, whether they are old or new.
        """
        self._check(chunk)
        ids = chunk["ids"].cpu().numpy().view(np.uint64)
        steps = chunk["recency"].cpu().numpy()
        slots = self._map.find(ids)
        held = slots >= 0
        new = (slots < 0).nonzero()[0]
        self._recency.touch(slots[held], steps[held])
        surplus = max(0, len(self) + len(new) - self.capacity)
        oldest = self._recency.oldest(min(surplus, len(self)))
        if surplus:
            rival_steps = np.concatenate([self._recency.steps[oldest], steps[new]])
            stays = np.ones(len(rival_steps), np.bool_)
            stays[by_age(rival_steps, np.concatenate([self._recency.ids[oldest], ids[new]]))[:surplus]] = False
            new = new[stays[len(oldest) :]]
            oldest = oldest[~stays[: len(oldest)]]
            slots[np.isin(slots, oldest)] = -1
        slots[new] = self._admit(ids[new], steps[new], oldest)
        kept = slots >= 0
        rows = slice(None) if kept.all() else torch.from_numpy(kept)
        self._write(slots[kept], {name: chunk[name].detach()[rows] for name in self._widths if name in chunk})

    def clear(self) -> None:
        """Removes every row and frees the memory. The counters stay."""
        if self._removed is not None:
            self._removed.append(self.used_since(0)[0])
        self._start_empty()

    def track_removals(self) -> None:
        """From now on, remembers the IDs that lose their row until `take_removed` collects them."""
        if self._removed is None:
            self._removed = []

    def take_removed(self) -> np.ndarray:
        """Returns the IDs that have lost their row since the last call and hold none now, as sorted uint64."""
        if self._removed is None:
            raise RuntimeError("Call track_removals() before take_removed().")
        ids = np.unique(np.concatenate([np.empty(0, np.uint64), *self._removed]))
        self._removed = []
        return ids[self._map.find(ids) < 0]

    def _start_empty(self) -> None:
        self._map = IdMap(self.capacity)
        self._recency = Recency()
        self._free: list[np.ndarray] = []  # drained slots
        self._unused = 0  # the first slot that has never been given out
        self.tensors.update({name: self._allocate(name, 0) for name in self._widths})
        self._grow(max(1, min(self.capacity, _FIRST_ROWS)))

    def _allocate(self, name: str, rows: int) -> Tensor:
        dtype = weight_dtype(self.spec) if name == "weight" else torch.float32
        try:
            return torch.empty(rows, self._widths[name], dtype=dtype, device=self.device)
        except torch.OutOfMemoryError:
            raise UserError(
                f"The dynamic table {self.spec.name!r} has no room on {self.device} to grow to {rows:,} rows. "
                "Lower its embedding.size, so that it evicts rows sooner, or resume on more GPUs."
            ) from None

    def _grow(self, rows: int) -> None:
        held = len(self._recency.ids)
        self._recency.grow(rows)
        if rows <= len(self.tensors["weight"]):
            return
        if self.device.type == "cpu" and rows * self.spec.row_bytes > _HUGE_PAGE_BYTES:
            rows = max(rows, min(self.capacity, _SMALL_BYTES // self.spec.row_bytes))
        for name in self._widths:
            grown = self._allocate(name, rows)
            grown[:held] = self.tensors[name][:held].detach()
            self.tensors[name] = grown

    def _take_vacant_slots(self, count: int) -> list[np.ndarray]:
        parts = []
        while count and self._free:
            slots = self._free.pop()
            if len(slots) > count:
                self._free.append(slots[count:])
            parts.append(slots[:count])
            count -= len(parts[-1])
        parts.append(np.arange(self._unused, self._unused + count))
        self._unused += count
        allocated = len(self._recency.ids)
        if self._unused > allocated:
            small = self.device.type == "cpu" and allocated * self.spec.row_bytes < _SMALL_BYTES
            self._grow(min(self.capacity, max(self._unused, allocated * 4 if small else allocated * 3 // 2)))
        return parts

    def _admit(self, ids: np.ndarray, steps: int | np.ndarray, evicted: np.ndarray) -> np.ndarray:
        """Gives `ids` the `evicted` slots, and vacant ones for the rest."""
        if len(evicted):
            self._forget(evicted)
        slots = np.concatenate([evicted, *self._take_vacant_slots(len(ids) - len(evicted))])
        self._map.insert(ids, slots)
        self._recency.ids[slots] = ids
        self._recency.touch(slots, steps)
        return slots

    def _forget(self, slots: np.ndarray) -> None:
        ids = self._recency.ids[slots]
        self._map.remove(ids)
        if self._removed is not None:
            self._removed.append(ids)

    def _first_weights(self, ids: np.ndarray) -> Tensor:
        """Returns the initial weights of new rows, which depend only on the seed and each ID."""
        low, high = self.spec.init_range
        seeds = salted(ids, self.seed)
        scale = np.float32((high - low) / 2**24)
        middle = np.float32((high + low) / 2)
        if compiled.active():
            from jagline.embeddings.dynamic import kernels

            weights = np.empty((len(ids), self.spec.width), np.float32)
            kernels.first_weights(seeds, scale, middle, weights)
        else:
            columns = np.arange(1, self.spec.width // 2 + 1, dtype=np.uint64) * GOLDEN
            halves = mix(seeds[:, None] + columns).view(np.int32)
            halves >>= 8  # 24 bits convert to float32 exactly.
            weights = halves.astype(np.float32)
            weights *= scale
            weights += middle
        weights[:, self.spec.dim :] = 0
        return torch.from_numpy(weights)

    def _write(self, slots: np.ndarray, values: Mapping[str, Tensor]) -> None:
        rows = to_device(torch.from_numpy(slots), self.device)
        for name, tensor in self.tensors.items():
            if name in values:
                put_rows(tensor.detach(), rows, to_device(values[name].to(tensor.dtype).contiguous(), self.device))
            else:
                tensor.index_fill_(0, rows, initial_state(self.spec.optimizer))

    def _slots_in_chunks(self, rows: int, since_step: int) -> Iterator[np.ndarray]:
        ids, _ = self.used_since(since_step)
        for start in range(0, len(ids), rows):
            # Slots are looked up again for each chunk, since the caller may train in between.
            slots = self._map.find(ids[start : start + rows])
            slots = slots[slots >= 0]
            if len(slots):
                yield slots

    def _read(self, slots: np.ndarray) -> dict[str, Tensor]:
        rows = torch.from_numpy(slots)
        return {
            name: tensor.index_select(0, rows.to(tensor.device)).cpu() for name, tensor in self.live_tensors().items()
        }

    def _check(self, chunk: Mapping[str, Tensor]) -> None:
        problem = f"The stored rows of table {self.spec.name!r} do not fit it"
        remedy = "Load rows that were saved from a table with the same dimension."
        if absent := [name for name in ("ids", "recency", "weight") if name not in chunk]:
            raise UserError(f"{problem}: they have no {absent[0]!r}. {remedy}")
        rows = chunk["ids"].numel()
        shapes = {"ids": [rows], "recency": [rows], **{name: [rows, width] for name, width in self._widths.items()}}
        for name, shape in shapes.items():
            if name in chunk and list(chunk[name].shape) != shape:
                raise UserError(f"{problem}: {name!r} has the shape {list(chunk[name].shape)}, not {shape}. {remedy}")
        if chunk["ids"].dtype != torch.int64 or chunk["recency"].dtype != torch.int64 or (chunk["recency"] < 0).any():
            raise UserError(f"{problem}: 'ids' and 'recency' must be int64, and 'recency' not negative. {remedy}")
        ordered = np.sort(chunk["ids"].cpu().numpy())
        if (ordered[1:] == ordered[:-1]).any():
            raise UserError(f"{problem}: an ID occurs twice in one chunk. Give each ID one row.")
