"""Training from a stream: every rank takes rows, and they agree step by step on how many each has."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Self

import torch

from jagline.batches.loading.loader import Step
from jagline.batches.planning.receipts import AssignmentLease, DataReceipt, DataReceiptBuilder
from jagline.batches.stream.reader import Portion
from jagline.configs.common.errors import UserError
from jagline.configs.common.extras import require_extra
from jagline.configs.data import KAFKA
from jagline.configs.run import RunConfig
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.state import Progress
from jagline.trainer.runtime.distributed import World
from jagline.trainer.training.callbacks import Callback, SaveAndStop, TrainingState
from jagline.trainer.training.reserve import Offer
from jagline.trainer.training.streams.base import TOLD_TO_STOP, Stream
from jagline.trainer.training.streams.flight import FlightStream

if TYPE_CHECKING:
    from jagline.batches.loading.training_batch import BatchMaker, Position, TrainingBatch


@contextmanager
def open_stream(config: RunConfig, world: World, run: RunFolder) -> Iterator[Stream]:
    """Opens the Kafka topic or the Flight endpoint that `data.train` names."""
    data = config.data
    if len(data.train) > 1:
        raise UserError("data.train must be one stream, or else files. Let a producer send the files' rows.")
    if data.valid_ratio:
        raise UserError("A stream cannot be split. Give validation rows with --valid, not data.valid_ratio.")
    if data.where:
        raise UserError("data.where is for files and tables. Let the producer choose a stream's rows.")
    with ExitStack() as cleanup:
        stream: Stream
        if data.train[0].startswith(KAFKA):
            require_extra("kafka", "Training from Kafka", "confluent_kafka")
            from jagline.trainer.training.streams.kafka import KafkaStream

            stream = KafkaStream(config, world, cleanup)
        else:
            stream = FlightStream(config, world, run, cleanup)
        with closing(stream):
            yield stream


class StreamFeed(Callback):
    """Feeds a stream's rows. Its batches run out whenever the stream is idle, so that signals are still heard.

    It is a callback too, so that a job whose stream fails saves what it has trained before it ends.
    """

    on_all_ranks = True
    steps_per_epoch: int | None = None

    def __init__(self, stream: Stream, batch_size: int, world: World) -> None:
        self._stream = stream
        self._world = world
        self._rows = max(batch_size // world.size + (world.rank < batch_size % world.size), 1)
        self._in_flight: deque[list[Portion]] = deque()
        self._trained: list[tuple[Portion, datetime]] = []
        self._ended = self._released = False
        self._others_are_busy = False
        self._failure: str | None = None

    def open(self, progress: Progress, maker: "BatchMaker") -> AbstractContextManager[Iterator["TrainingBatch"]]:
        self._maker = maker
        self._stream.listen(progress.stream)
        return nullcontext(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> "TrainingBatch":
        if self._failure:
            raise StopIteration
        reader = self._stream.reader
        world = self._world
        seconds = self._stream.patience(self._others_are_busy)
        reserve = None if self._released else self._stream.reserve
        offer = reserve.offer(self._rows, seconds) if reserve else Offer(self._rows, 0)
        block, portions, counts = reader.take(offer.rows, 0 if reserve else seconds)
        # One all-reduce gives every rank the rows of each, followed by five sums.
        state = torch.zeros(world.size + 5, dtype=torch.long)
        state[world.rank] = len(block)
        is_full = len(block) == self._rows
        failure = None if portions else self._stream.failure  # the rows before it are trained first
        flags = [not reader.has_received_all, not reader.ended, is_full, failure is not None]
        state[world.size :] = torch.tensor([offer.waiting, *flags])
        *rows, waiting, receiving_ranks, open_ranks, full_ranks, failed_ranks = world.sum(state).tolist()
        self._others_are_busy = full_ranks > is_full
        if failed_ranks:
            self._failure = next(filter(None, world.all_gather(failure)))
        if reserve:
            reserve.note_step(sum(rows), waiting, bool(receiving_ranks))
        self._ended = not open_ranks
        if not any(rows):
            if self._in_flight:  # the stream's position must not pass rows that are still to be trained
                self._in_flight[-1] += portions
            else:
                self._note(portions)
            raise StopIteration
        self._in_flight.append(portions)
        return self._maker.make(Step(block.padded(max(rows)), len(block), sum(rows), counts=counts))

    def in_pause(self, state: TrainingState) -> None:
        if self._failure:
            raise SaveAndStop(self._failure)

    def record(self, position: "Position") -> None:
        self._note(self._in_flight.popleft())

    def exhausted(self, progress: Progress) -> bool:
        over = self._ended and not self._in_flight and not self._released and not self._failure
        if over and not progress.step:
            raise UserError(f"The stream ended without a row: {self._stream.reader.endpoint.reason}.")
        return over

    def release(self) -> bool:
        """Stops the stream. Batches at hand are trained first, and the rest stay in the journal or with the broker."""
        self._released = True
        self._stream.reader.replay(None)
        self._stream.reader.endpoint.stop(TOLD_TO_STOP)
        return self._ended or self._failure is not None

    def checkpoint(self, progress: Progress) -> list[DataReceipt]:
        progress.stream = self._stream.checkpoint(progress.stream)
        trained = self._trained
        self._trained = []
        return [receipt for portion, moment in trained for receipt in self._receipts(portion, moment)]

    def _receipts(self, portion: Portion, moment: datetime) -> Iterator[DataReceipt]:
        """Yields a portion's receipts. Its IDs were counted as a whole, so each receipt gets a share by its rows."""
        tokens = portion.tokens
        rows_left = portion.stop - portion.start
        for shard, start, stop in self._stream.leases(portion):
            rows = stop - start
            share = tokens * rows // rows_left
            tokens -= share
            rows_left -= rows
            lease = AssignmentLease(f"stream/{shard.file}", f"rank-{self._world.rank}", [shard])
            builder = DataReceiptBuilder.skipped(rows) if portion.skipped else DataReceiptBuilder.accepted(rows, share)
            yield builder.covering(start, stop).build(lease, moment)

    def _note(self, portions: list[Portion]) -> None:
        """Records trained portions, and joins each to the one before if it continues that."""
        for portion in portions:
            self._stream.advance(portion)
            if self._trained and _continues(portion, last := self._trained[-1][0]):
                self._trained.pop()
                portion = replace(last, stop=portion.stop, tokens=last.tokens + portion.tokens)
            if portion.stop > portion.start:
                self._trained.append((portion, datetime.now(UTC)))


def _continues(portion: Portion, last: Portion) -> bool:
    return (portion.place, portion.start, portion.skipped) == (last.place, last.stop, last.skipped)
