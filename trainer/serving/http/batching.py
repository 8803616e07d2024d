"""Scores concurrent requests together. Nothing waits for company: a batch is whatever queued during the last one."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from jagline.batches.encode.counts import IdCounts
from jagline.trainer.bundles.columns import Columns
from jagline.trainer.bundles.row_model import RowModel

Result = TypeVar("Result")
# The rows and requests of one call of the model, and its tallies of IDs.
Observer = Callable[[int, int, dict[str, IdCounts]], None]
# The model's columns, or rows as they were sent, all with the same keys.
Input = Columns | list[dict[str, Any]]


@dataclass
class _Request:
    model: RowModel
    data: Input
    future: "asyncio.Future[Any]"
    result: np.ndarray | Exception | None = None

    @property
    def rows(self) -> int:
        return len(self.data if isinstance(self.data, list) else next(iter(self.data.values())))

    @property
    def form(self) -> tuple[object, ...]:
        """Requests of one form can be joined with no change to what a value means."""
        if isinstance(self.data, list):
            return self.model, frozenset(self.data[0])
        return self.model, *((name, array.type) for name, array in self.data.items())


class MicroBatcher:
    """The model runs on one thread of its own, and the event loop reads the next requests meanwhile."""

    def __init__(self, batch_rows: int, observe: Observer) -> None:
        self._batch_rows = batch_rows
        self._observe = observe
        self._queue: deque[_Request] = deque()
        self._thread = ThreadPoolExecutor(1, "jagline-model")
        self._busy = False  # whether a batch is being scored, or is about to start

    async def score(self, model: RowModel, data: Input) -> np.ndarray:
        """Rows that are not read yet are read together with those of other requests, which costs little more."""
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self._queue.append(_Request(model, data, future))
        if not self._busy:
            self._busy = True
            loop.call_soon(self._start_batch)  # so that the requests which arrived with this one join it
        if isinstance(result := await future, Exception):
            raise result
        return np.asarray(result)

    async def alone(self, work: Callable[[], Result]) -> Result:
        """Runs `work` on the model's thread, between batches."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def close(self) -> None:
        self._thread.shutdown()

    def _start_batch(self) -> None:
        """Waking another thread is costly, so the event loop does it once for a batch and not for each request."""
        batch: list[_Request] = []
        rows = 0
        while self._queue and (not batch or rows + self._queue[0].rows <= self._batch_rows):
            batch.append(self._queue.popleft())
            rows += batch[-1].rows
        self._busy = bool(batch)
        if batch:
            self._thread.submit(self._run_batch, batch)

    def _run_batch(self, batch: list[_Request]) -> None:
        groups: dict[object, list[_Request]] = {}
        for request in batch:
            groups.setdefault(request.form if len(batch) > 1 else None, []).append(request)
        for group in groups.values():
            self._score(group)
        batch[0].future.get_loop().call_soon_threadsafe(self._deliver, batch)

    def _deliver(self, batch: list[_Request]) -> None:
        for request in batch:
            if not request.future.done():
                request.future.set_result(request.result)
        self._start_batch()

    def _score(self, group: list[_Request]) -> None:
        """A batch that fails is halved until the requests at fault stand alone."""
        first = group[0]
        counts = dict[str, IdCounts]()
        try:
            scores = first.model.score(_joined(first.model, [request.data for request in group]), counts)
            self._observe(len(scores), len(group), counts)
        except Exception as error:
            if len(group) == 1:
                first.result = error
            else:
                self._score(group[: len(group) // 2])
                self._score(group[len(group) // 2 :])
            return
        for request in group:
            request.result, scores = scores[: request.rows], scores[request.rows :]


def _joined(model: RowModel, inputs: list[Any]) -> Columns:
    if isinstance(inputs[0], list):
        return model.reader.from_dicts([row for rows in inputs for row in rows])
    if len(inputs) == 1:
        return dict(inputs[0])
    return {name: pa.concat_arrays([columns[name] for columns in inputs]) for name in inputs[0]}
