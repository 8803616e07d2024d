"""Calls to a service that may hang, made on a thread so that training need not wait for it."""

import threading
import time
from collections import deque
from collections.abc import Callable


class BackgroundCalls:
    """Makes calls one after the other, on a thread that never keeps the process alive. They must not raise."""

    def __init__(self, name: str) -> None:
        self._calls: deque[Callable[[], None]] = deque()  # the first is the one under way
        self._changed = threading.Condition()
        self._began = 0.0
        self._hangs = False
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def submit(self, call: Callable[[], None]) -> None:
        """Queues a call, unless the same one is still waiting for its turn."""
        with self._changed:
            if not self._calls:
                self._began = time.monotonic()
            if call not in list(self._calls)[1:]:
                self._calls.append(call)
                self._changed.notify_all()

    def note_progress(self) -> None:
        """Restarts the wait for a long call, a part of which the service has just answered."""
        with self._changed:
            self._began = time.monotonic()
            self._hangs = False
            self._changed.notify_all()

    def finish(self, patience: float) -> bool:
        """Returns True once all calls are made, or False once one has taken `patience` seconds.

        After that it waits no more until the service has caught up, so that a dead one costs that time only once.
        """
        with self._changed:
            while self._calls and not self._hangs:
                left = self._began + patience - time.monotonic()
                self._hangs = not self._changed.wait(max(left, 0))
            return not self._calls

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._calls)
            self._calls[0]()
            with self._changed:
                self._calls.popleft()
                self._began = time.monotonic()
                self._hangs = self._hangs and bool(self._calls)
                self._changed.notify_all()
