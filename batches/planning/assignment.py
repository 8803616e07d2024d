"""Which rank trains which rows at which step, for the part of an epoch that is still to do."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

Interval = tuple[int, int]


def merged(intervals: Iterable[Interval]) -> list[Interval]:
    result: list[Interval] = []
    for start, stop in sorted(intervals):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(stop, result[-1][1])
        elif stop > start:
            result.append((start, stop))
    return result


def complement(intervals: Iterable[Interval], total: int) -> list[Interval]:
    bounds = [0, *(bound for interval in merged(intervals) for bound in interval), total]
    return [(start, stop) for start, stop in zip(bounds[::2], bounds[1::2], strict=True) if stop > start]


def length(intervals: Iterable[Interval]) -> int:
    return sum(stop - start for start, stop in intervals)


class Assignment:
    """Assigns intervals of the epoch's line of rows to the ranks, in rounds of `round_steps` steps.

    Within a round each rank reads one unbroken stretch. One long round decodes the least; rounds of one step give the
    same global batches at every world size. Assigning what is left anew gives each rank the same batches.
    """

    def __init__(
        self,
        remaining: list[Interval],
        batch_size: int,
        world_size: int,
        round_steps: int | None = None,
        steps_done: int = 0,
    ) -> None:
        self._remaining = remaining
        self._batch_size = batch_size
        self.world_size = world_size
        self._starts = [0, *accumulate(stop - start for start, stop in remaining)]
        self.rows = self._starts[-1]
        self.steps = -(-self.rows // batch_size)
        self._round_steps = round_steps or self.steps + steps_done + 1
        self._steps_done = steps_done

    def global_rows(self, step: int) -> int:
        return min(self._batch_size, self.rows - step * self._batch_size)

    def padded_rows(self, step: int) -> int:
        return -(-self.global_rows(step) // self.world_size)

    def intervals(self, step: int, rank: int) -> list[Interval]:
        round_start = step - (step + self._steps_done) % self._round_steps
        first = max(round_start, 0)
        last = min(round_start + self._round_steps, self.steps)
        start = first * self._batch_size + self._rows_below(first, last, rank) + self._rows_of(first, step, rank)
        return self._on_line(start, start + self._rows_of(step, step + 1, rank))

    def _rows_of(self, first: int, last: int, rank: int) -> int:
        return self._rows_below(first, last, rank + 1) - self._rows_below(first, last, rank)

    def _rows_below(self, first: int, last: int, rank: int) -> int:
        """The rows that all lower ranks get in these steps. Only the very last step may be short."""

        def share(rows: int) -> int:
            return rows // self.world_size * rank + min(rows % self.world_size, rank)

        return (last - 1 - first) * share(self._batch_size) + share(self.global_rows(last - 1)) if last > first else 0

    def _on_line(self, start: int, stop: int) -> list[Interval]:
        intervals = []
        place = bisect_right(self._starts, start) - 1
        while start < stop:
            end = min(stop, self._starts[place + 1])
            shift = self._remaining[place][0] - self._starts[place]
            intervals.append((start + shift, end + shift))
            start = end
            place = place + 1
        return intervals
