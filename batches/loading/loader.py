"""Loads one rank's steps of an assignment, as encoded rows that know their position in the data."""

from bisect import bisect_right
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby

from jagline.batches.encode.block import Block, concatenate
from jagline.batches.encode.counts import IdCounts, add_counts
from jagline.batches.loading.prefetch import Prefetcher
from jagline.batches.loading.windows import UNREADABLE, Window, WindowReader
from jagline.batches.planning.assignment import Assignment, Interval
from jagline.batches.planning.plan import DataPlan, Lease, RowRange


@dataclass(frozen=True)
class Span:
    """The part of a step that comes from one lease: the rows at offsets `start:stop` of the lease's training order.

    `examples` is less than `stop - start` if some of these rows are in `unreadable` microshards.
    """

    lease: Lease
    start: int
    stop: int
    examples: int
    tokens: int
    unreadable: tuple[RowRange, ...] = ()
    # Under a listwise loss, `start` and `stop` are moved to the bounds of requests. These are the offsets before that.
    assigned: Interval | None = None


@dataclass
class Step:
    """One rank's rows of one step."""

    block: Block  # the encoded rows, padded to the same count on every rank
    rows: int  # the number of rows without padding
    # This counts the real rows of all ranks. It is only an average if batches are cut at the bounds of requests.
    global_rows: int
    spans: list[Span] = field(default_factory=list)
    counts: dict[str, IdCounts] = field(default_factory=dict)


def assignment_for(
    plan: DataPlan, remaining: list[Interval], batch_size: int, world_size: int, steps_done: int = 0
) -> Assignment:
    """Returns the assignment for training, with rounds as long as suit the plan."""
    round_steps = None
    if plan.rows <= plan.window_rows:
        # Every rank decodes the only lease anyway, so batches can be the same at every world size at no cost.
        round_steps = 1
    elif not plan.shuffle:
        # The ranks move through the files together, a window each, so that training follows the files' order in time.
        round_steps = -(-plan.window_rows * world_size // batch_size)
    return Assignment(remaining, batch_size, world_size, round_steps, steps_done)


def load_steps(
    reader: WindowReader, epoch: int, assignment: Assignment, rank: int, count_tokens: bool = False
) -> Generator[Step, None, None]:
    """Yields a rank's steps of an epoch. The next window is read in the background while this one is cut into steps."""
    reader.check_unchanged()
    leases = reader.plan.leases(epoch)
    lease_starts = [lease.start for lease in leases]

    def offsets(step: int) -> Iterator[tuple[Lease, int, int]]:
        """Yields each lease that the step takes rows from, with the start and stop of these rows within the lease."""
        for start, stop in assignment.intervals(step, rank):
            while start < stop:
                lease = leases[bisect_right(lease_starts, start) - 1]
                end = min(stop, lease.start + lease.rows)
                yield lease, start - lease.start, end - lease.start
                start = end

    def padded_rows(step: int) -> int:
        """Returns a row count that is the same on every rank, though each knows only its own leases' requests."""
        overhang = reader.plan.longest_request - 1
        if not overhang:
            return assignment.padded_rows(step)
        # Each interval may grow at its end, to take in the rest of a request.
        most_intervals = max(len(assignment.intervals(step, peer)) for peer in range(assignment.world_size))
        return assignment.padded_rows(step) + overhang * most_intervals

    needed_leases = groupby(lease.number for step in range(assignment.steps) for lease, _, _ in offsets(step))
    with closing(Prefetcher((reader.read(leases[number]) for number, _ in needed_leases), limit=1)) as windows:
        window: Window | None = None
        for step in range(assignment.steps):
            blocks = []
            spans = []
            counts: dict[str, IdCounts] = {}
            for lease, start, stop in offsets(step):
                if window is None or window.lease is not lease:
                    window = None  # Frees the old window before the prefetcher starts to read another.
                    window = next(windows)
                assigned = None if window.request_bounds is None else (start, stop)
                first_row = window.cut(start)
                end_row = window.cut(stop)
                addresses = window.order[first_row:end_row]
                if window.unreadable:
                    addresses = addresses[addresses != UNREADABLE]
                blocks.append(window.rows.take(addresses))
                tokens = blocks[-1].count_ids() if count_tokens else 0
                spans.append(Span(lease, first_row, end_row, len(blocks[-1]), tokens, window.unreadable, assigned))
                if start == 0:  # Only one rank has a lease's first row, so each lease is counted once.
                    add_counts(counts, window.counts)
            block = concatenate(blocks or [reader.empty])
            yield Step(block.padded(padded_rows(step)), len(block), assignment.global_rows(step), spans, counts)
