"""Scores concurrent requests together. No request waits for others: a batch is whatever queued during the last one."""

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
# Is told of each call of the model: its number of rows, its number of requests, and its counts of IDs.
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
        if isinstance(self.data, list):
            return len(self.data)
        return len(next(iter(self.data.values())))

    @property
    def batch_key(self) -> tuple[object, ...]:
        """A key that is equal for requests whose rows can be joined without changing what a value means."""
        if isinstance(self.data, list):
            return self.model, frozenset(self.data[0])
        return self.model, *((name, array.type) for name, array in self.data.items())


class MicroBatcher:
    """Runs the model on a thread of its own, while the event loop reads the next requests."""

    def __init__(self, batch_rows: int, observe: Observer) -> None:
        self._batch_rows = batch_rows
        self._observe = observe
        self._queue: deque[_Request] = deque()
        self._thread = ThreadPoolExecutor(1, "jagline-model")
        self._busy = False  # whether a batch is being scored, or is about to start

    async def score(self, model: RowModel, data: Input) -> np.ndarray:
        """Returns [rows, scores]. Rows that are still dicts are read together with those of other requests."""
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self._queue.append(_Request(model, data, future))
        if not self._busy:
            self._busy = True
            loop.call_soon(self._start_batch)  # so that the requests which arrived with this one join it
        result = await future
        if isinstance(result, Exception):
            raise result
        return np.asarray(result)

    async def run_alone(self, work: Callable[[], Result]) -> Result:
        """Runs `work` on the model's thread, between batches."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def close(self) -> None:
        self._thread.shutdown()

    def _start_batch(self) -> None:
        """Hands the queued requests to the model's thread, up to `batch_rows`.

        Waking another thread is costly, so the event loop does it once for a batch and not for each request.
        """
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
            key = request.batch_key if len(batch) > 1 else None  # a lone request is spared the cost of its key
            groups.setdefault(key, []).append(request)
        for group in groups.values():
            self._score(group)
        batch[0].future.get_loop().call_soon_threadsafe(self._deliver, batch)

    def _deliver(self, batch: list[_Request]) -> None:
        for request in batch:
            if not request.future.done():
                request.future.set_result(request.result)
        self._start_batch()

    def _score(self, group: list[_Request]) -> None:
        """Sets each request's result. A group that fails is halved until the requests at fault stand alone."""
        first = group[0]
        counts: dict[str, IdCounts] = {}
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
        start = 0
        for request in group:
            request.result = scores[start : start + request.rows]
            start += request.rows


def _joined(model: RowModel, inputs: list[Any]) -> Columns:
    if isinstance(inputs[0], list):
        return model.reader.from_dicts([row for rows in inputs for row in rows])
    if len(inputs) == 1:
        return dict(inputs[0])
    return {name: pa.concat_arrays([columns[name] for columns in inputs]) for name in inputs[0]}
