"""Retries through a store's short outages, and gives up on a long one."""

import logging
import math
import os
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from jagline.configs.common.errors import UserError

log = logging.getLogger("jagline")

_OUTAGE_SECONDS = 300
# A store that has never answered is more likely misnamed than down.
_FIRST_CONTACT_SECONDS = 20
_WARN_AFTER_SECONDS = 2
_SHORTEST_PAUSE = 0.1
_LONGEST_PAUSE = 5
# Two failures further apart than this count as separate outages, even if no request succeeded between them.
_FORGOTTEN_SECONDS = 120

_thread = threading.local()


def seconds_from(variable: str, default: float) -> float:
    """Returns the number of seconds in an environment variable, or `default` if it is unset."""
    try:
        seconds = float(os.environ.get(variable, default))
        if 0 < seconds < math.inf:
            return seconds
    except ValueError:
        pass
    raise UserError(f"{variable} must be a number of seconds above 0, not {os.environ[variable]!r}.")


@contextmanager
def without_retries() -> Iterator[None]:
    """Makes this thread's requests fail at once. Use it where the caller tries again later, or need not succeed."""
    before = getattr(_thread, "impatient", False)
    _thread.impatient = True
    try:
        yield
    finally:
        _thread.impatient = before


class Outage:
    """Tracks how long one store has been failing.

    All threads share it, so that a job waits out the time limit only once.
    """

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._patience = seconds_from("JAGLINE_OUTAGE_SECONDS", _OUTAGE_SECONDS)
        self._has_answered = False
        self._began: float | None = None
        self._last_failure = -math.inf
        self._warned = False

    def end(self) -> None:
        if self._warned:
            log.info("%s answers again.", self._uri)
        self._has_answered = True
        self._began = None
        self._warned = False

    def wait_to_retry(self, cause: str) -> bool:
        """Records a failure. Returns True after a pause, or False if the caller should give up."""
        now = time.monotonic()
        began = self._began
        if began is None or now - self._last_failure > _FORGOTTEN_SECONDS:
            began = now
            self._began = now
        self._last_failure = now
        lasted = now - began
        patience = self._patience if self._has_answered else min(self._patience, _FIRST_CONTACT_SECONDS)
        if lasted >= patience or getattr(_thread, "impatient", False):
            return False
        if lasted >= _WARN_AFTER_SECONDS and not self._warned:
            self._warned = True
            log.warning("%s does not answer (%s). Trying again for up to %g seconds.", self._uri, cause, patience)
        # The pause grows with the outage, and is random so that the ranks do not all come back at once.
        pause = min(max(lasted, _SHORTEST_PAUSE), _LONGEST_PAUSE) * random.SystemRandom().uniform(0.5, 1)
        time.sleep(min(pause, patience - lasted))
        return True
