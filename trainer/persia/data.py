"""Datasets, and the loader that turns their batches into `PersiaTrainingBatch` objects."""

import logging
import queue
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cached_property

import torch

from jagline.batches.loading.prefetch import Prefetcher
from jagline.configs.common.errors import UserError
from jagline.trainer.persia import session
from jagline.trainer.persia.base_ctx import trainer_ctx
from jagline.trainer.persia.contents import Contents
from jagline.trainer.persia.embedding.data import PersiaBatch, contents_of
from jagline.trainer.persia.train_ctx import TrainCtx
from jagline.trainer.persia.training_batch import PersiaTrainingBatch

log = logging.getLogger("jagline")

_POLL_SECONDS = 0.2


class _Channel(queue.Queue[Contents]):
    def send(self, batch: PersiaBatch | Contents) -> None:
        self.put(contents_of(batch))


class IterableDatasetBase(ABC):
    """The base class of what a `DataLoader` reads.

    A subclass's `consume_dataset` passes each batch to `self.sender.send`, and yields once for each.

    Args:
        buffer_size: The number of batches to read ahead.
    """

    buffer_size = 10

    def __init__(self, buffer_size: int = 10) -> None:
        if buffer_size < 1:
            raise UserError(f"buffer_size is {buffer_size}. Give 1 or more.")
        self.buffer_size = buffer_size

    @cached_property
    def sender(self) -> _Channel:
        return _Channel(self.buffer_size)

    @property
    def receiver(self) -> _Channel:
        return self.sender

    @abstractmethod
    def __iter__(self) -> Iterator[PersiaBatch]: ...

    @abstractmethod
    def consume_dataset(self) -> Iterator[int]: ...

    def _batches(self, timeout: float, reproducible: bool) -> Generator[Contents, None, None]:
        for _ in self.consume_dataset():
            try:
                contents = self.receiver.get(timeout=timeout)
            except queue.Empty:
                _timed_out(timeout)
                return
            yield contents


class IterableDataset(IterableDatasetBase):
    """A dataset in the trainer's own process. Subclass it, and yield `PersiaBatch` objects from `__iter__`.

    That method runs on a thread, up to `buffer_size` batches ahead.
    """

    def consume_dataset(self) -> Iterator[int]:
        for number, batch in enumerate(self):
            self.sender.send(batch)
            yield number

    def _batches(self, timeout: float, reproducible: bool) -> Generator[Contents, None, None]:
        batches = super()._batches(timeout, reproducible)
        if reproducible:  # On a thread, the dataset would race the model for the global random numbers.
            yield from batches
            return
        ahead = Prefetcher(batches, self.buffer_size)
        try:
            # `yield from` would also close the prefetcher at shutdown, when its thread can no longer be joined.
            for contents in ahead:  # noqa: UP028
                yield contents
        finally:
            if not sys.is_finalizing():
                ahead.close()


class StreamingDataset(IterableDatasetBase):
    """The batches that `DataCtx` producers send to this rank. Up to `buffer_size` of them are queued."""

    def __iter__(self) -> Iterator[PersiaBatch]:
        raise NotImplementedError("A StreamingDataset is read through a DataLoader.")

    def consume_dataset(self) -> Iterator[int]:
        for number, contents in enumerate(self._batches(float("inf"), False)):
            self.sender.send(contents)
            yield number

    def _batches(self, timeout: float, reproducible: bool) -> Generator[Contents, None, None]:
        endpoint = session.current().stream(self.buffer_size)
        deadline = time.monotonic() + timeout
        while True:
            item = endpoint.take(min(timeout, _POLL_SECONDS))
            if item is not None:
                yield item.payload
                deadline = time.monotonic() + timeout
                continue
            for check in session.health_checks:
                check()
            if endpoint.ended:
                return
            if time.monotonic() >= deadline:
                _timed_out(timeout)
                return


class DataLoader:
    """Yields a dataset's batches as `PersiaTrainingBatch` objects. Iterate it inside a context.

    Args:
        dataset: An `IterableDataset` or a `StreamingDataset`.
        forward_buffer_size: Ignored.
        timeout_ms: The loader ends when no batch has come for this long.
        num_workers: Ignored.
        reproducible: Whether to run an `IterableDataset` without its thread.
        embedding_staleness: Ignored, since a batch is looked up only in `forward`.
    """

    def __init__(
        self,
        dataset: IterableDatasetBase,
        forward_buffer_size: int = 10,
        timeout_ms: int = 600_000,
        num_workers: int = 10,
        reproducible: bool = False,
        embedding_staleness: int | None = None,
    ) -> None:
        if not isinstance(dataset, IterableDatasetBase):
            raise UserError(
                f"A DataLoader cannot read a {type(dataset).__name__}. Subclass persia.data.IterableDataset."
            )
        self.dataset = dataset
        self.timeout_ms = timeout_ms
        self.num_workers = num_workers
        self.reproducible = reproducible

    def __iter__(self) -> Iterator[PersiaTrainingBatch]:
        context = trainer_ctx()
        if context is None:
            raise UserError("A DataLoader was iterated outside any context. Move the loop into `with TrainCtx(...)`.")
        current = session.current()
        empty = True
        steps_before = context.steps_asked if isinstance(context, TrainCtx) else 0
        with closing(self.dataset._batches(self.timeout_ms / 1000, self.reproducible)) as batches:
            for contents in batches:
                empty = False
                yield PersiaTrainingBatch(contents, current, context.device_id)
        # A pass that only evaluated may have run on this rank alone, and must not wait for the others.
        if (
            isinstance(context, TrainCtx)
            and context is trainer_ctx()
            and (context.steps_asked > steps_before or (empty and torch.is_grad_enabled()))
        ):
            context.end_pass()


def _timed_out(seconds: float) -> None:
    log.warning("No batch came for %g s (timeout_ms), so the DataLoader ends.", seconds)
