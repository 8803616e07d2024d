"""What the training loop draws its batches from, and accounts to for them."""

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
    """All ranks call each method together, and get the same number of batches."""

    steps_per_epoch: int | None  # None when nobody can know

    def open(self, progress: Progress, maker: BatchMaker) -> AbstractContextManager[Iterator[TrainingBatch]]:
        """The batches that the current epoch still holds."""

    def record(self, position: Position) -> None:
        """Notes that a batch has been trained."""

    def exhausted(self, progress: Progress) -> bool:
        """Whether the whole of the current epoch is trained."""

    def release(self) -> bool:
        """Asks to stop early. Returns whether that loses nothing; if not, it is asked again after more batches."""

    def checkpoint(self, progress: Progress) -> list[DataReceipt]:
        """Writes the position into `progress`, and gives this rank's receipts since the last call."""


class FileFeed:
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
            last = self._spans[-1][0] if self._spans else None
            if (
                last is not None
                and last.lease is span.lease
                and last.stop == span.start
                and last.unreadable == span.unreadable
                and _due(last)[1] == _due(span)[0]
            ):
                examples = last.examples + span.examples
                tokens = last.tokens + span.tokens
                assigned = last.assigned and span.assigned and (last.assigned[0], span.assigned[1])
                span = Span(last.lease, last.start, span.stop, examples, tokens, last.unreadable, assigned)
                self._spans.pop()
            self._spans.append((span, datetime.now(UTC)))

    def exhausted(self, progress: Progress) -> bool:
        return progress.epoch_step == self.steps_per_epoch

    def release(self) -> bool:
        return True

    def checkpoint(self, progress: Progress) -> list[DataReceipt]:
        spans = self._spans
        self._spans = []
        ours = [
            [span.lease.start + offset for offset in (span.start, span.stop, *_due(span))]
            for span, _ in spans
            if span.lease.epoch == progress.epoch
        ]
        parts = self._world.all_gather([ours, sum(length([_due(span)]) - span.examples for span, _ in spans)])
        progress.rows -= sum(surplus for _, surplus in parts)  # the steps counted the rows that were due
        done = [offsets for part, _ in parts for offsets in part]
        if self._reader.plan.longest_request > 1:
            progress.assigned = _union([*_assigned(progress), *(offsets[2:] for offsets in done)])
        progress.trained = _union([*progress.trained, *(offsets[:2] for offsets in done)])
        return [receipt for span, time in spans if span.stop > span.start for receipt in self._receipts(span, time)]

    def _receipts(self, span: Span, time: datetime) -> Iterator[DataReceipt]:
        outcomes = [(DataReceiptBuilder.accepted(span.examples, span.tokens), span.lease.row_ranges)]
        if skipped := span.stop - span.start - span.examples:
            outcomes.append((DataReceiptBuilder.skipped(skipped), span.unreadable))
        for builder, cuts in outcomes:
            lease = AssignmentLease(span.lease.id, f"rank-{self._world.rank}", self._reader.plan.microshards(cuts))
            yield builder.covering(span.start, span.stop).build(lease, time)


def _due(span: Span) -> Interval:
    return span.assigned or (span.start, span.stop)


def _assigned(progress: Progress) -> list[list[int]]:
    """What the steps of this epoch have been given. With nothing trained, `assigned` is the last epoch's."""
    return progress.trained and (progress.assigned or progress.trained)


def _union(intervals: list[list[int]]) -> list[list[int]]:
    return [list(interval) for interval in merged((start, stop) for start, stop in intervals)]
