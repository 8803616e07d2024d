"""Runs an iterator ahead of its consumer, on threads."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Prefetcher(Generic[Item]):
    """Runs a generator on a background thread, which starts at once. Always `close` it.

    It makes another item only while the items that wait for the consumer weigh less than `limit`.
    """

    def __init__(
        self, items: Generator[Item, None, None], limit: int, weigh: Callable[[Item], int] = lambda _: 1
    ) -> None:
        self._ready: deque[tuple[Item, int]] = deque()
        self._weight = 0
        self._finished = False
        self._closed = False
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._thread = threading.Thread(
            target=self._produce, args=(items, limit, weigh), name="jagline-loader", daemon=True
        )
        self._thread.start()

    def __iter__(self) -> Iterator[Item]:
        return self

    def __next__(self) -> Item:
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._finished)
            if not self._ready:
                raise self._error or StopIteration
            item, weight = self._ready.popleft()
            self._weight -= weight
            self._changed.notify_all()
            return item

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()
        self._ready.clear()

    def _produce(self, items: Generator[Item, None, None], limit: int, weigh: Callable[[Item], int]) -> None:
        try:
            for item in items:
                weight = weigh(item)
                with self._changed:
                    self._ready.append((item, weight))
                    # The consumer must be able to free the item while this thread waits.
                    del item
                    self._weight += weight
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._weight < limit or self._closed)
                    if self._closed:
                        break
        except BaseException as error:
            self._error = error
        finally:
            items.close()
            with self._changed:
                self._finished = True
                self._changed.notify_all()


def mapped(
    function: Callable[[Item], Result], items: Generator[Item, None, None], workers: int
) -> Generator[Result, None, None]:
    """Works like `map` on threads, at most `workers` items ahead. Results and errors come in a plain loop's order."""
    with closing(items):
        if workers == 1:
            yield from map(function, items)
            return
        with ThreadPoolExecutor(workers, "jagline-collate") as pool:
            running: deque[Future[Result]] = deque()
            failure = None
            while True:
                try:
                    running.append(pool.submit(function, next(items)))
                except StopIteration:
                    break
                except Exception as error:
                    failure = error
                    break
                while running and (len(running) == workers or running[0].done()):
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
            if failure is not None:
                raise failure
