"""Holds back a stream's newest rows for a while, so that the publishing gate has rows that no model has seen."""

import time
from typing import NamedTuple

import pyarrow as pa

from jagline.batches.stream.reader import StreamReader

_MOST_ROWS = 5000  # on each rank
_SHARE = 10  # one in this many of all rows so far is held back
_IDLE_SECONDS = 5.0
FEWEST_ROWS = 200


class Offer(NamedTuple):
    """The rows that one rank has for a step."""

    rows: int  # the rows that it may train now
    waiting: int  # the rows that are neither trained nor judged


class Reserve:
    """Delays rows, and neither reorders nor drops any. They are trained once newer ones come, or once judged."""

    def __init__(self, reader: StreamReader) -> None:
        self._reader = reader
        self._handed_out = 0
        self._cleared = 0  # rows next in line that need not wait
        self._last_rows_at = time.monotonic()
        self.due = False  # whether the gate must now judge the waiting rows, as no newer ones will come soon

    def offer(self, rows: int, seconds: float) -> Offer:
        """Waits up to `seconds` for enough rows to train `rows` and keep the reserve."""
        wanted = rows + min((self._handed_out + rows) // (_SHARE - 1) + 1, _MOST_ROWS)
        waiting = self._reader.look_ahead(wanted, 0 if self._cleared else seconds)
        kept = min((self._handed_out + waiting) // _SHARE, _MOST_ROWS)
        allowed = min(max(waiting - kept, self._cleared), rows, waiting)
        self._handed_out += allowed
        self._cleared = max(min(self._cleared, waiting) - allowed, 0)
        return Offer(allowed, waiting - allowed - self._cleared)

    def note_step(self, rows: int, waiting: int, more_may_come: bool) -> None:
        """Updates `due` from a step's sums over all ranks. Only rank 0's `due` counts, as the ranks' clocks differ."""
        if rows:
            self._last_rows_at = time.monotonic()
        idle = waiting >= FEWEST_ROWS and time.monotonic() - self._last_rows_at > _IDLE_SECONDS
        self.due = bool(waiting) and not rows and (idle or not more_may_come)

    def next_in_line(self) -> list[pa.RecordBatch]:
        """Returns the rows to judge on, which are the oldest waiting. A producer may be far ahead of the model."""
        batches = []
        room = _MOST_ROWS
        for batch in self._reader.upcoming():
            if room:
                batches.append(batch[:room])
                room -= len(batches[-1])
        return batches

    def clear(self) -> None:
        """Lets the rows that are waiting now be trained."""
        self._cleared = self._reader.look_ahead(0, 0)
        self.due = False
