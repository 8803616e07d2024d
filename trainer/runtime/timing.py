"""Measures where the training thread's time goes."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

TRAINING = "training"


class Timers:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    def measure(self, part: str) -> "_Measurement":
        return _Measurement(self.seconds, part)


class _Measurement:
    """Times a block. It is a class because that is cheaper than `contextmanager`, and each step has five of these."""

    def __init__(self, seconds: dict[str, float], part: str) -> None:
        self._seconds = seconds
        self._part = part

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self._seconds[self._part] += time.perf_counter() - self._start


class TimeBook:
    """Adds up `seconds` by activity. An inner activity pauses the outer one.

    `parts` returns running totals for the parts of a step. What they gain during `TRAINING` is added to `seconds` too.
    """

    def __init__(self, seconds: dict[str, float], parts: Callable[[], dict[str, float]]) -> None:
        self._seconds = seconds
        self._parts = parts
        self._activity: str | None = None
        self._started = 0.0
        self._parts_at_start = parts()

    @contextmanager
    def spent_on(self, activity: str) -> Iterator[None]:
        outer = self._activity
        self._switch_to(activity)
        yield
        self._switch_to(outer)

    def _switch_to(self, activity: str | None) -> None:
        now = time.perf_counter()
        parts = self._parts()
        spent = {} if self._activity is None else {self._activity: now - self._started}
        if self._activity == TRAINING:
            spent |= {part: total - self._parts_at_start[part] for part, total in parts.items()}
        for name, seconds in spent.items():
            self._seconds[name] = self._seconds.get(name, 0.0) + seconds
        self._activity = activity
        self._started = now
        self._parts_at_start = parts
