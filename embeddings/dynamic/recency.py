"""Which ID holds each slot of a dynamic table, and which slots were used longest ago."""

import numpy as np

_FREE = np.iinfo(np.int64).max
_NONE = np.empty(0, np.int64)
_QUEUE_SHARE = 8


def by_age(steps: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The order of eviction: the earliest step first, and within a step the smallest ID."""
    order = np.argsort(ids)
    return order[np.argsort(steps[order], kind="stable")]


class Recency:
    """Keeps the oldest eighth of the slots in a sorted queue, and searches again only when that is spent.

    Using a slot merely writes its step, which makes its queue entry stale. So every entry is paid for by one lookup or
    one eviction, and the cost per ID does not grow with the table.
    """

    def __init__(self) -> None:
        self.ids = np.empty(0, np.uint64)
        self.steps = np.empty(0, np.int64)
        self._queue = _NONE
        self._queue_steps = _NONE

    def grow(self, slots: int) -> None:
        extra = slots - len(self.ids)
        self.ids = np.concatenate([self.ids, np.zeros(extra, np.uint64)])
        self.steps = np.concatenate([self.steps, np.full(extra, _FREE)])

    def touch(self, slots: np.ndarray, steps: int | np.ndarray) -> None:
        self.steps[slots] = steps
        if len(self._queue) and len(slots):
            earliest = steps.min() if isinstance(steps, np.ndarray) else steps
            if earliest <= self._queue_steps[-1]:  # these slots may belong inside the queue
                self._queue = _NONE
                self._queue_steps = _NONE

    def release(self, slots: np.ndarray) -> None:
        self.steps[slots] = _FREE

    def since(self, step: int) -> np.ndarray:
        """The slots last used at `step` or later, oldest first."""
        slots = ((self.steps >= step) & (self.steps != _FREE)).nonzero()[0]
        return slots[by_age(self.steps[slots], self.ids[slots])]

    def oldest(self, count: int, spared: np.ndarray = _NONE) -> np.ndarray:
        """The `count` oldest slots, in order, apart from `spared` ones, which were touched just now."""
        window = 2 * count
        while count:
            fresh = (self.steps.take(self._queue[:window]) == self._queue_steps[:window]).nonzero()[0]
            if len(fresh) >= count:
                slots = self._queue[fresh[:count]]
                self._queue, self._queue_steps = self._queue[fresh[0] :], self._queue_steps[fresh[0] :]
                return slots
            if window >= len(self._queue):
                return self._search(count, spared)
            window *= 4
        return _NONE

    def _search(self, count: int, spared: np.ndarray) -> np.ndarray:
        steps = self.steps.copy()
        steps[spared] = _FREE
        wanted = min(count + len(steps) // _QUEUE_SHARE, int(np.count_nonzero(steps != _FREE)))
        last = np.partition(steps, wanted - 1)[wanted - 1]
        slots = (steps <= last).nonzero()[0]
        slots = slots[by_age(steps[slots], self.ids[slots])]
        # A queue must hold every slot up to its last step, so it ends before the step of the spared ones.
        end = np.searchsorted(steps[slots], self.steps[spared].min()) if len(spared) else len(slots)
        self._queue = slots[:end]
        self._queue_steps = steps[slots[:end]]
        return slots[:count]
