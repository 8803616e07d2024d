"""Tracks which ID holds each slot of a dynamic table, and which slots were used longest ago."""

import numpy as np

# the step of a slot that no ID holds
_FREE = np.iinfo(np.int64).max
_EMPTY = np.empty(0, np.int64)
_QUEUE_SHARE = 8


def by_age(steps: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Returns the order of eviction: the earliest step first, and within a step the smallest ID."""
    order = np.argsort(ids)
    return order[np.argsort(steps[order], kind="stable")]


class Recency:
    """Keeps the oldest eighth of the slots in a sorted queue, and searches all slots again only when that runs out.

    Using a slot only writes its step, which invalidates its entry in the queue. Every entry is thus consumed by one
    lookup or one eviction, and the cost per ID does not grow with the table.
    """

    def __init__(self) -> None:
        self.ids = np.empty(0, np.uint64)
        self.steps = np.empty(0, np.int64)
        self._queue = _EMPTY
        self._queue_steps = _EMPTY

    def grow(self, slots: int) -> None:
        extra = slots - len(self.ids)
        self.ids = np.concatenate([self.ids, np.zeros(extra, np.uint64)])
        self.steps = np.concatenate([self.steps, np.full(extra, _FREE)])

    def touch(self, slots: np.ndarray, steps: int | np.ndarray) -> None:
        self.steps[slots] = steps
        if len(self._queue) and len(slots):
            earliest = steps.min() if isinstance(steps, np.ndarray) else steps
            # These slots may belong inside the queue, so it must be rebuilt.
            if earliest <= self._queue_steps[-1]:
                self._queue = _EMPTY
                self._queue_steps = _EMPTY

    def release(self, slots: np.ndarray) -> None:
        self.steps[slots] = _FREE

    def since(self, step: int) -> np.ndarray:
        """Returns the slots last used at `step` or later, oldest first."""
        slots = ((self.steps >= step) & (self.steps != _FREE)).nonzero()[0]
        return slots[by_age(self.steps[slots], self.ids[slots])]

    def oldest(self, count: int, spared: np.ndarray = _EMPTY) -> np.ndarray:
        """Returns the `count` oldest slots in order, leaving out the `spared` ones, which were touched just now."""
        window = 2 * count
        while count:
            valid = (self.steps.take(self._queue[:window]) == self._queue_steps[:window]).nonzero()[0]
            if len(valid) >= count:
                slots = self._queue[valid[:count]]
                self._queue = self._queue[valid[0] :]
                self._queue_steps = self._queue_steps[valid[0] :]
                return slots
            if window >= len(self._queue):
                return self._search(count, spared)
            window *= 4
        return _EMPTY

    def _search(self, count: int, spared: np.ndarray) -> np.ndarray:
        steps = self.steps.copy()
        steps[spared] = _FREE
        wanted = min(count + len(steps) // _QUEUE_SHARE, int(np.count_nonzero(steps != _FREE)))
        last_step = np.partition(steps, wanted - 1)[wanted - 1]
        slots = (steps <= last_step).nonzero()[0]
        slots = slots[by_age(steps[slots], self.ids[slots])]
        # The queue must hold every slot up to its last step, so it has to end before the step of the spared slots.
        end = np.searchsorted(steps[slots], self.steps[spared].min()) if len(spared) else len(slots)
        self._queue = slots[:end]
        self._queue_steps = steps[slots[:end]]
        return slots[:count]
