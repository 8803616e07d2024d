"""Training from a stream: every rank listens, and they agree step by step on how many rows each has."""

import logging
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa
import torch

from jagline.batches.loading.loader import Step
from jagline.batches.planning.receipts import AssignmentLease, DataReceipt, DataReceiptBuilder, Microshard
from jagline.batches.stream.endpoint import StreamEndpoint
from jagline.batches.stream.journal import Journal
from jagline.batches.stream.reader import Portion, StreamReader
from jagline.configs.common.errors import UserError
from jagline.configs.run import RunConfig
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.state import Progress
from jagline.trainer.runtime.distributed import World
from jagline.trainer.training.reserve import Offer, Reserve
from jagline.trainer.training.signals import Interrupted, Signals

if TYPE_CHECKING:
    from jagline.batches.loading.training_batch import BatchMaker, Position, TrainingBatch

log = logging.getLogger("jagline")

# How long a rank waits to fill its batch. A rank must never wait for good: the producer may be blocked on another.
_FILL_SECONDS = 0.2
_SAMPLING_SECONDS = 60.0
_REMEMBERED_PRODUCERS = 10_000
_TOLD_TO_STOP = "the trainer was told to stop"


class Stream:
    """Producers wait until `listen`, so a job that knows its features never acknowledges a batch unchecked."""

    def __init__(self, config: RunConfig, world: World, run: RunFolder, cleanup: ExitStack) -> None:
        if len(config.data.train) > 1:
            raise UserError("data.train must be one stream, or else files. Let a producer send the files' rows.")
        if config.data.valid_ratio:
            raise UserError("A stream cannot be split. Give validation rows with --valid, not data.valid_ratio.")
        self._config, self._world, self._cleanup = config, world, cleanup
        self.reader = StreamReader(StreamEndpoint(config.data.train[0], config.data.stream, world.rank), config)
        self.reserve: Reserve | None = None  # the publishing gate's, if it has no validation rows
        self._run = run
        self._journal: Journal | None = None
        self._sequences: dict[str, int] = {}
        self._listening = False
        self._checkpointed = False

    def journal(self, stored: Mapping[str, Any]) -> Journal:
        """All ranks call it together. The first call opens it, at the position that `Progress.stream` has stored."""
        if self._journal is None:
            world = self._world
            world.broadcast(self._run.mark)  # a folder that is no run would be removed after an error
            journal = self._journal = Journal(
                self._run.path / "stream", stored.get("journals", {}), world.rank, world.size
            )
            self._sequences = dict(stored.get("sequences", {}))
            self._gather_sequences(journal)
            if backlog := sum(world.all_gather(journal.backlog)):
                log.info("First training the %s acknowledged batches in %s.", f"{backlog:,}", self._run.path / "stream")
            self.reader.replay(journal.replay())
            self.reader.endpoint.store_in(journal, self._sequences)
        return self._journal

    def listen(self, stored: Mapping[str, Any]) -> Journal:
        journal = self.journal(stored)
        if not self._listening:
            self._listening = True
            endpoint = self.reader.endpoint
            endpoint.announce(self._world.all_gather(endpoint.address))
            log.info("Listening for producers on %s", endpoint.address)
        return journal

    def checkpoint(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The next `Progress.stream`. Batches stay until the checkpoint after theirs, in case that one is damaged."""
        journal = self.journal(stored)
        self._prune(journal)
        self._checkpointed = True
        positions = {name: at for part in self._world.all_gather(journal.positions()) for name, at in part.items()}
        self._gather_sequences(journal)
        endpoint = self.reader.endpoint
        state = self._world.broadcast(lambda: {"ended": endpoint.reason, "producers": endpoint.producers})
        return {**state, "journals": positions, "sequences": dict(self._sequences)}

    def close(self) -> None:
        self.reader.endpoint.close()
        if self._journal is not None:
            self._journal.close()
            if self._checkpointed:
                self._prune(self._journal)

    def _prune(self, journal: Journal) -> None:
        with suppress(OSError, ValueError):  # the writer has just replaced that checkpoint
            for checkpoint in self._run.checkpoints()[:1]:
                journal.prune(checkpoint.progress.stream.get("journals", {}))

    def _gather_sequences(self, journal: Journal) -> None:
        for part in self._world.all_gather(dict(journal.sequences)):
            for producer, sequence in part.items():
                self._sequences[producer] = max(self._sequences.pop(producer, -1), sequence)
        self._sequences = dict(list(self._sequences.items())[-_REMEMBERED_PRODUCERS:])

    def sample(self) -> pa.Table | None:
        """On rank 0, the first rows of all ranks, to infer features from. They are trained like any others."""
        self._cleanup.enter_context((signals := Signals()).caught())  # what is acknowledged must be trained
        self.listen({})
        world, first_seen = self._world, None
        while True:
            batches = self.reader.peek(_FILL_SECONDS)
            overdue = first_seen is not None and time.monotonic() - first_seen > _SAMPLING_SECONDS
            state = [sum(batch.num_rows for batch in batches), not self.reader.endpoint.ended, overdue]
            rows, open_ranks, overdue_ranks, stops = world.sum(torch.tensor([*state, signals.received])).tolist()
            if stops:
                self.reader.endpoint.stop(_TOLD_TO_STOP)
            if rows >= self._config.data.stream.sample_rows or not open_ranks or overdue_ranks:
                break
            first_seen = first_seen or (time.monotonic() if rows else None)
        if not rows and stops:
            raise Interrupted(max(world.all_gather(signals.received)))
        if not rows:
            raise UserError(f"The stream ended without a row: {self.reader.endpoint.reason}.")
        return self.gathered(batches)

    def gathered(self, batches: list[pa.RecordBatch]) -> pa.Table | None:
        """On rank 0, the batches of all ranks as one table."""
        parts = self._world.gather_bytes(_serialized(_joined(batches)))
        return _joined([pa.ipc.open_stream(part).read_all() for part in parts]) if parts else None


@contextmanager
def opened(config: RunConfig, world: World, run: RunFolder) -> Iterator[Stream]:
    with ExitStack() as cleanup, closing(Stream(config, world, run, cleanup)) as stream:
        yield stream


def _joined(parts: list[Any]) -> pa.Table:
    try:
        return pa.concat_tables([pa.table(part) for part in parts] or [pa.table({})], promote_options="permissive")
    except pa.ArrowException as error:
        raise UserError(f"The stream's first batches disagree: {error}. Set data.stream.sample to a file.") from None


def _serialized(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


class StreamFeed:
    """Its batches also run out whenever the stream is idle, so that the pipeline empties and signals are heard."""

    steps_per_epoch: int | None = None

    def __init__(self, stream: Stream, batch_size: int, world: World) -> None:
        self._stream, self._world = stream, world
        self._rows = max(batch_size // world.size + (world.rank < batch_size % world.size), 1)
        self._in_flight: deque[list[Portion]] = deque()
        self._trained: list[tuple[Portion, datetime]] = []
        self._ended = self._released = False

    def open(self, progress: Progress, maker: "BatchMaker") -> AbstractContextManager[Iterator["TrainingBatch"]]:
        self._maker = maker
        self._journal = self._stream.listen(progress.stream)
        return nullcontext(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> "TrainingBatch":
        reader, world = self._stream.reader, self._world
        reserve = None if self._released else self._stream.reserve
        offer = reserve.offer(self._rows, _FILL_SECONDS) if reserve else Offer(self._rows, 0)
        block, portions, counts = reader.take(offer.rows, 0 if reserve else _FILL_SECONDS)
        state = torch.zeros(world.size + 3, dtype=torch.long)
        state[world.rank] = len(block)
        state[world.size :] = torch.tensor([offer.waiting, not reader.has_received_all, not reader.ended])
        *rows, waiting, receiving_ranks, open_ranks = world.sum(state).tolist()
        if reserve:
            reserve.note_step(sum(rows), waiting, bool(receiving_ranks))
        self._ended = not open_ranks
        if not any(rows):
            if self._in_flight:  # the journal's position must not pass rows that are still to be trained
                self._in_flight[-1] += portions
            else:
                self._note(portions)
            raise StopIteration
        self._in_flight.append(portions)
        return self._maker.make(Step(block.padded(max(rows)), len(block), sum(rows), counts=counts))

    def record(self, position: "Position") -> None:
        self._note(self._in_flight.popleft())

    def exhausted(self, progress: Progress) -> bool:
        over = self._ended and not self._in_flight and not self._released
        if over and not progress.step:
            raise UserError(f"The stream ended without a row: {self._stream.reader.endpoint.reason}.")
        return over

    def release(self) -> bool:
        """Queued batches are trained first. What is left of an earlier start's stays in the journal."""
        self._released = True
        self._stream.reader.replay(None)
        self._stream.reader.endpoint.stop(_TOLD_TO_STOP)
        return self._ended

    def checkpoint(self, progress: Progress) -> list[DataReceipt]:
        progress.stream = self._stream.checkpoint(progress.stream)
        trained, self._trained = self._trained, []
        receipts = []
        for portion, moment in trained:
            name, rows = f"{portion.producer}/{portion.sequence}", portion.stop - portion.start
            lease = AssignmentLease(f"stream/{name}", f"rank-{self._world.rank}", [Microshard(name, 0, portion.rows)])
            builder = (
                DataReceiptBuilder.skipped(rows)
                if portion.skipped
                else DataReceiptBuilder.accepted(rows, portion.tokens)
            )
            receipts.append(builder.covering(portion.start, portion.stop).build(lease, moment))
        return receipts

    def _note(self, portions: list[Portion]) -> None:
        for portion in portions:
            if portion.place:
                self._journal.advance(portion.place, portion.stop, portion.rows)
            if self._trained and _continues(portion, last := self._trained[-1][0]):
                self._trained.pop()
                portion = replace(last, stop=portion.stop, tokens=last.tokens + portion.tokens)
            if portion.rows:
                self._trained.append((portion, datetime.now(UTC)))


def _continues(portion: Portion, last: Portion) -> bool:
    return (portion.place, portion.start, portion.skipped) == (last.place, last.stop, last.skipped)
