"""The feeds from which the training loop draws its batches, and to which it reports what it has trained."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing
from datetime import UTC, datetime
from typing import Protocol

from jagline.batches.loading.loader import Span, assignment_for, load_steps
from jagline.batches.loading.training_batch import BatchMaker, Position, TrainingBatch
from jagline.batches.loading.windows import WindowReader
from jagline.batches.planning.assignment import Interval, complement, length, merged
from jagline.batches.planning.receipts import AssignmentLease, DataReceipt, DataReceiptBuilder
from jagline.trainer.runs.state import Progress
from jagline.trainer.runtime.distributed import World


class Feed(Protocol):
    """A source of training batches. All ranks call each method together, and get the same number of batches."""

    steps_per_epoch: int | None  # None when nobody can know

    def open(self, progress: Progress, maker: BatchMaker) -> AbstractContextManager[Iterator[TrainingBatch]]:
        """Gives the batches of the current epoch that have not been trained yet."""

    def record(self, position: Position) -> None:
        """Notes that a batch has been trained."""

    def exhausted(self, progress: Progress) -> bool:
        """Whether the whole of the current epoch is trained."""

    def release(self) -> bool:
        """Asks to stop early, and returns whether no row is lost by that. If one is, the loop asks again later."""

    def checkpoint(self, progress: Progress) -> list[DataReceipt]:
        """Writes the position into `progress`, and returns this rank's receipts since the last call."""


class FileFeed:
    """Feeds the rows of files, tables or frames, in the order of their data plan."""

    def __init__(self, reader: WindowReader, world: World) -> None:
        self._reader = reader
        self._world = world
        self._config = reader.encoder.config
        self._batch_size = self._config.train.batch_size
        self.steps_per_epoch: int | None = -(-reader.plan.rows // self._batch_size)
        self._spans: list[tuple[Span, datetime]] = []

    def open(self, progress: Progress, maker: BatchMaker) -> AbstractContextManager[Iterator[TrainingBatch]]:
        plan = self._reader.plan
        remaining = complement([(start, stop) for start, stop in _assigned(progress)], plan.rows)
        assignment = assignment_for(plan, remaining, self._batch_size, self._world.size, progress.epoch_step)
        steps = load_steps(self._reader, progress.epoch, assignment, self._world.rank, count_tokens=True)
        return closing(maker.prefetched(steps, self._config.data.prefetch, self._world.cores))

    def record(self, position: Position) -> None:
        for span in position.spans:
            if self._spans and _continues(span, last := self._spans[-1][0]):
                self._spans.pop()
                span = _joined(last, span)
            self._spans.append((span, datetime.now(UTC)))

    def exhausted(self, progress: Progress) -> bool:
        return progress.epoch_step == self.steps_per_epoch

    def release(self) -> bool:
        return True

    def checkpoint(self, progress: Progress) -> list[DataReceipt]:
        spans = self._spans
        self._spans = []
        # Each entry holds the start and stop of the trained rows, and then those of the assigned rows.
        rank_offsets = [
            [span.lease.start + offset for offset in (span.start, span.stop, *_assigned_range(span))]
            for span, _ in spans
            if span.lease.epoch == progress.epoch
        ]
        rank_surplus = sum(length([_assigned_range(span)]) - span.examples for span, _ in spans)
        by_rank = self._world.all_gather([rank_offsets, rank_surplus])
        progress.rows -= sum(surplus for _, surplus in by_rank)  # The steps counted assigned rows, not trained ones.
        done = [offsets for entries, _ in by_rank for offsets in entries]
        if self._reader.plan.longest_request > 1:
            progress.assigned = _union([*_assigned(progress), *(offsets[2:] for offsets in done)])
        progress.trained = _union([*progress.trained, *(offsets[:2] for offsets in done)])
        return [receipt for span, time in spans if span.stop > span.start for receipt in self._receipts(span, time)]

    def _receipts(self, span: Span, time: datetime) -> Iterator[DataReceipt]:
        """Yields a receipt for the span's trained rows and, if some were unreadable, one for those."""
        outcomes = [(DataReceiptBuilder.accepted(span.examples, span.tokens), span.lease.row_ranges)]
        if skipped := span.stop - span.start - span.examples:
            outcomes.append((DataReceiptBuilder.skipped(skipped), span.unreadable))
        for builder, row_ranges in outcomes:
            lease = AssignmentLease(
                span.lease.id, f"rank-{self._world.rank}", self._reader.plan.microshards(row_ranges)
            )
            yield builder.covering(span.start, span.stop).build(lease, time)


def _continues(span: Span, last: Span) -> bool:
    """Whether `span` begins where `last` ends, so that one receipt can cover both."""
    return (
        last.lease is span.lease
        and last.stop == span.start
        and last.unreadable == span.unreadable
        and _assigned_range(last)[1] == _assigned_range(span)[0]
    )


def _joined(first: Span, second: Span) -> Span:
    examples = first.examples + second.examples
    tokens = first.tokens + second.tokens
    assigned = first.assigned and second.assigned and (first.assigned[0], second.assigned[1])
    return Span(first.lease, first.start, second.stop, examples, tokens, first.unreadable, assigned)


def _assigned_range(span: Span) -> Interval:
    """Returns the offsets that a step was assigned, before its ends were moved to keep requests whole."""
    return span.assigned or (span.start, span.stop)


def _assigned(progress: Progress) -> list[list[int]]:
    """Returns the rows that this epoch's steps were assigned. Until one is trained, `assigned` is the last epoch's."""
    return progress.trained and (progress.assigned or progress.trained)


def _union(intervals: list[list[int]]) -> list[list[int]]:
    return [list(interval) for interval in merged((start, stop) for start, stop in intervals)]
