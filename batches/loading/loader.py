"""One rank's steps of an assignment, as encoded rows that know their position in the data."""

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
    """Offsets `start:stop` of a lease. `examples` falls short of them by the rows of `unreadable` microshards."""

    lease: Lease
    start: int
    stop: int
    examples: int
    tokens: int
    unreadable: tuple[RowRange, ...] = ()
    assigned: Interval | None = None  # the offsets before they were moved to the bounds of requests, if they were


@dataclass
class Step:
    """One rank's rows of one step."""

    block: Block  # with its padding
    rows: int  # without
    global_rows: int  # real rows over all ranks; on average, if batches end with requests
    spans: list[Span] = field(default_factory=list)
    counts: dict[str, IdCounts] = field(default_factory=dict)


def assignment_for(
    plan: DataPlan, remaining: list[Interval], batch_size: int, world_size: int, steps_done: int = 0
) -> Assignment:
    """The assignment for training."""
    round_steps = None
    if plan.rows <= plan.window_rows:  # every rank decodes the one lease anyway, so the world size need not matter
        round_steps = 1
    elif not plan.shuffle:  # the ranks move through the files together, which keeps their order in time
        round_steps = -(-plan.window_rows * world_size // batch_size)
    return Assignment(remaining, batch_size, world_size, round_steps, steps_done)


def load_steps(
    reader: WindowReader, epoch: int, assignment: Assignment, rank: int, count_tokens: bool = False
) -> Generator[Step, None, None]:
    """The next window is read in the background while this one is cut into steps."""
    reader.check_unchanged()
    leases = reader.plan.leases(epoch)
    starts = [lease.start for lease in leases]

    def offsets(step: int) -> Iterator[tuple[Lease, int, int]]:
        for start, stop in assignment.intervals(step, rank):
            while start < stop:
                lease = leases[bisect_right(starts, start) - 1]
                end = min(stop, lease.start + lease.rows)
                yield lease, start - lease.start, end - lease.start
                start = end

    def padded_rows(step: int) -> int:
        """The same on every rank, though each knows only the requests of its own leases."""
        if not (overhang := reader.plan.longest_request - 1):
            return assignment.padded_rows(step)
        ends = max(len(assignment.intervals(step, other)) for other in range(assignment.world_size))
        return assignment.padded_rows(step) + overhang * ends

    needed = groupby(lease.number for step in range(assignment.steps) for lease, _, _ in offsets(step))
    with closing(Prefetcher((reader.read(leases[number]) for number, _ in needed), limit=1)) as windows:
        window: Window | None = None
        for step in range(assignment.steps):
            blocks = []
            spans = []
            counts: dict[str, IdCounts] = {}
            for lease, start, stop in offsets(step):
                if window is None or window.lease is not lease:
                    window = None  # frees it before the next but one is read
                    window = next(windows)
                assigned = None if window.request_bounds is None else (start, stop)
                cuts = window.cut(start), window.cut(stop)
                rows = window.order[slice(*cuts)]
                blocks.append(window.rows.take(rows[rows != UNREADABLE] if window.unreadable else rows))
                tokens = blocks[-1].count_ids() if count_tokens else 0
                spans.append(Span(lease, *cuts, len(blocks[-1]), tokens, window.unreadable, assigned))
                if start == 0:  # exactly one rank gets here for each lease
                    add_counts(counts, window.counts)
            block = concatenate(blocks or [reader.empty])
            yield Step(block.padded(padded_rows(step)), len(block), assignment.global_rows(step), spans, counts)
