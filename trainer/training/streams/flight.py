"""Training from producers over Arrow Flight. Every rank listens, and journals each batch before it acknowledges it."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import pyarrow as pa
import torch

from jagline.batches.planning.receipts import Microshard
from jagline.batches.stream.endpoint import StreamEndpoint
from jagline.batches.stream.journal import Journal
from jagline.batches.stream.reader import SAMPLING_SECONDS, Portion, StreamReader
from jagline.configs.common.errors import UserError
from jagline.configs.run import RunConfig
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runtime.distributed import World
from jagline.trainer.training.signals import Interrupted, Signals
from jagline.trainer.training.streams.base import FILL_SECONDS, TOLD_TO_STOP, Stream

log = logging.getLogger("jagline")

_REMEMBERED_PRODUCERS = 10_000


class FlightStream(Stream):
    """Producers wait until `listen`, so a job that knows its features never acknowledges a batch unchecked."""

    def __init__(self, config: RunConfig, world: World, run: RunFolder, cleanup: ExitStack) -> None:
        self._endpoint = StreamEndpoint(config.data.train[0], config.data.stream, world.rank)
        super().__init__(StreamReader(self._endpoint, config), world)
        self._config = config
        self._cleanup = cleanup
        self._run = run
        self._journal: Journal | None = None
        self._sequences: dict[str, int] = {}
        self._listening = False
        self._checkpointed = False

    def journal(self, stored: Mapping[str, Any]) -> Journal:
        """Returns this rank's journal. The first call, which all ranks make together, opens it at `stored`."""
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
            self._endpoint.store_in(journal, self._sequences)
        return self._journal

    def listen(self, stored: Mapping[str, Any]) -> None:
        self.journal(stored)
        if not self._listening:
            self._listening = True
            endpoint = self._endpoint
            endpoint.announce(self._world.all_gather(endpoint.address))
            log.info("Listening for producers on %s", endpoint.address)

    def advance(self, portion: Portion) -> None:
        if self._journal and portion.place:
            self._journal.advance(portion.place, portion.stop, portion.rows)

    def leases(self, portion: Portion) -> Iterator[tuple[Microshard, int, int]]:
        yield Microshard(f"{portion.producer}/{portion.sequence}", 0, portion.rows), portion.start, portion.stop

    def checkpoint(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the position to store. Trained batches stay for one more checkpoint, in case this one is damaged."""
        journal = self.journal(stored)
        self._prune(journal)
        self._checkpointed = True
        positions = {name: at for part in self._world.all_gather(journal.positions()) for name, at in part.items()}
        self._gather_sequences(journal)
        endpoint = self._endpoint
        state = self._world.broadcast(lambda: {"ended": endpoint.reason, "producers": endpoint.producers})
        return {**stored, **state, "journals": positions, "sequences": dict(self._sequences)}

    def close(self) -> None:
        self._endpoint.close()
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
        """Returns the first rows of all ranks. They are kept, and trained like any others."""
        # Acknowledged rows must still be trained, so from here on a signal must not end the process at once.
        signals = Signals()
        self._cleanup.enter_context(signals.caught())
        self.listen({})
        world = self._world
        first_seen = None
        while True:
            batches = self.reader.peek(FILL_SECONDS)
            overdue = first_seen is not None and time.monotonic() - first_seen > SAMPLING_SECONDS
            state = [sum(batch.num_rows for batch in batches), not self._endpoint.ended, overdue]
            rows, open_ranks, overdue_ranks, stops = world.sum(torch.tensor([*state, signals.received])).tolist()
            if stops:
                self._endpoint.stop(TOLD_TO_STOP)
            if rows >= self._config.data.stream.sample_rows or not open_ranks or overdue_ranks:
                break
            first_seen = first_seen or (time.monotonic() if rows else None)
        if not rows and stops:
            raise Interrupted(max(world.all_gather(signals.received)))
        if not rows:
            raise UserError(f"The stream ended without a row: {self._endpoint.reason}.")
        return self.gathered(batches)
