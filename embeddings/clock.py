"""What every table update needs to know about the current step."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Clock:
    # This is the step being trained, counted from 1. It is Adam's step, and the recency of the rows that it uses.
    step: int = 1
    lr_multiplier: float = 1.0  # the schedule's factor on every learning rate
    lookup_seconds: float = 0.0
    update_seconds: float = 0.0

    @contextmanager
    def updating(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.update_seconds += time.perf_counter() - start
