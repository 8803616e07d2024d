"""Catches SIGINT, SIGTERM and a scheduler's warning while a model trains."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# What Slurm's `--signal` and other schedulers send ahead of a time limit.
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, and a checkpoint holds all that was trained."""

    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


class Signals:
    """The first signal asks for a checkpoint and a stop. A second Ctrl-C stops at once."""

    received = 0

    @contextmanager
    def caught(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGTERM, *filter(_is_ours_to_catch, WARNINGS)]
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        previous = {number: signal.signal(number, self._note) for number in numbers}
        for handler in previous.values():  # a stream listens for them before the loop does
            if isinstance(outer := getattr(handler, "__self__", None), Signals):
                self.received = self.received or outer.received
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number


def _is_ours_to_catch(number: int) -> bool:
    """Whether jagline may handle this warning. A script that has its own handler keeps it."""
    handler = signal.getsignal(number)
    return handler == signal.SIG_DFL or isinstance(getattr(handler, "__self__", None), Signals)
