"""A stream's newest rows wait to be trained, so that the publishing gate always has rows that no model has seen."""

import time
from typing import NamedTuple

import pyarrow as pa

from jagline.batches.stream.reader import StreamReader

_MOST_ROWS = 5000  # on each rank
_SHARE = 10  # one row in this many, of all so far
_IDLE_SECONDS = 5.0
FEWEST_ROWS = 200


class Offer(NamedTuple):
    """One rank's answer for a step."""

    rows: int  # that it may train now
    waiting: int  # that are neither trained nor judged


class Reserve:
    """It keeps the rows in order, and holds back none for good: they train once newer ones come, or once judged."""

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
        """Takes the sums over all ranks. Rank 0's `due` decides, as the ranks' clocks differ."""
        if rows:
            self._last_rows_at = time.monotonic()
        idle = waiting >= FEWEST_ROWS and time.monotonic() - self._last_rows_at > _IDLE_SECONDS
        self.due = bool(waiting) and not rows and (idle or not more_may_come)

    def next_in_line(self) -> list[pa.RecordBatch]:
        """The rows to judge on. A producer may be far ahead, and its latest rows say little about today's model."""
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
