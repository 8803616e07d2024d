"""Decides which rank trains which rows at which step, for the part of an epoch that is still to do.

Rows are named by their offset in the epoch's training order.
"""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

# the offsets from a start up to, but not including, a stop
Interval = tuple[int, int]


def merged(intervals: Iterable[Interval]) -> list[Interval]:
    """Returns the intervals sorted, with those that touch or overlap joined and empty ones dropped."""
    result: list[Interval] = []
    for start, stop in sorted(intervals):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(stop, result[-1][1])
        elif stop > start:
            result.append((start, stop))
    return result


def complement(intervals: Iterable[Interval], total: int) -> list[Interval]:
    """Returns the parts of `0:total` that no interval covers."""
    bounds = [0, *(bound for interval in merged(intervals) for bound in interval), total]
    return [(start, stop) for start, stop in zip(bounds[::2], bounds[1::2], strict=True) if stop > start]


def length(intervals: Iterable[Interval]) -> int:
    return sum(stop - start for start, stop in intervals)


class Assignment:
    """Divides the `remaining` rows of an epoch among the ranks, in rounds of `round_steps` steps.

    Within a round each rank reads consecutive rows. By default there is one long round, which decodes the fewest rows
    twice. Rounds of one step give the same global batches at every world size. A job that resumes passes `steps_done`,
    so that each rank gets the batches that it would have had without the interruption.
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
        """Returns the number of rows that all ranks together have in this step."""
        return min(self._batch_size, self.rows - step * self._batch_size)

    def padded_rows(self, step: int) -> int:
        """Returns the most rows that any rank has in this step, which the others pad their batches to."""
        return -(-self.global_rows(step) // self.world_size)

    def intervals(self, step: int, rank: int) -> list[Interval]:
        """Returns the rank's rows of this step, as offsets in the epoch."""
        round_start = step - (step + self._steps_done) % self._round_steps
        first_step = max(round_start, 0)
        stop_step = min(round_start + self._round_steps, self.steps)
        start = (
            first_step * self._batch_size
            + self._rows_of_lower_ranks(first_step, stop_step, rank)
            + self._rows_of(first_step, step, rank)
        )
        return self._epoch_offsets(start, start + self._rows_of(step, step + 1, rank))

    def _rows_of(self, first_step: int, stop_step: int, rank: int) -> int:
        return self._rows_of_lower_ranks(first_step, stop_step, rank + 1) - self._rows_of_lower_ranks(
            first_step, stop_step, rank
        )

    def _rows_of_lower_ranks(self, first_step: int, stop_step: int, rank: int) -> int:
        """Counts the rows that all lower ranks get in these steps. Only the epoch's last step may be short."""

        def share(rows: int) -> int:
            return rows // self.world_size * rank + min(rows % self.world_size, rank)

        if stop_step <= first_step:
            return 0
        return (stop_step - 1 - first_step) * share(self._batch_size) + share(self.global_rows(stop_step - 1))

    def _epoch_offsets(self, start: int, stop: int) -> list[Interval]:
        """Translates a range of the remaining rows, counted without gaps, into offsets in the epoch."""
        intervals = []
        index = bisect_right(self._starts, start) - 1
        while start < stop:
            end = min(stop, self._starts[index + 1])
            shift = self._remaining[index][0] - self._starts[index]
            intervals.append((start + shift, end + shift))
            start = end
            index += 1
        return intervals
