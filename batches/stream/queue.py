"""An endpoint's state: the batches that it has acknowledged and, on rank 0, the producers that it knows."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa

log = logging.getLogger("jagline")

Reply = dict[str, Any]


class Place(NamedTuple):
    """A batch's position in a journal."""

    journal: str
    number: int
    trained_rows: int = 0  # how many of its rows were trained before the run resumed


@dataclass(frozen=True)
class StreamItem:
    batch: pa.RecordBatch
    metadata: bytes
    producer: str
    sequence: int  # counts the producer's sends from 0, over all ranks
    payload: Any = None  # what the `validate` callback returned
    place: Any = None  # This is a `Place` for Flight and `Messages` for Kafka. Both have `trained_rows`.
    # A skipped item holds a bad message or none, and only advances the stream's position.
    skipped: bool = False


class BatchQueue:
    """A bounded queue that accepts or refuses each (producer, sequence) once, and gives repeats the same answer.

    One lock covers accepting, sealing and taking, so nothing can be accepted once `ended` has been true. The lock is
    released while a batch is stored, so that the trainer need not wait for the disk. Other sends do wait.
    """

    def __init__(self, max_batches: int, max_bytes: int) -> None:
        self.reason: str | None = None  # why no more batches are accepted
        self.counters = {"batches": 0, "rows": 0, "bytes": 0, "refused": 0, "retries": 0}
        self._max_batches = max_batches
        self._max_bytes = max_bytes
        self._items: deque[tuple[StreamItem, int]] = deque()
        self._bytes = 0
        self._storing = False
        # A producer sends one batch at a time, so its latest verdict is the only one that it can ask for again.
        self._verdicts: dict[str, tuple[int, Reply]] = {}
        self._changed = threading.Condition()
        self._active_at = time.monotonic()

    def __len__(self) -> int:
        return len(self._items)

    @property
    def ended(self) -> bool:
        with self._changed:
            return self.reason is not None and not self._items and not self._storing

    def idle_seconds(self) -> float:
        with self._changed:
            return 0.0 if self._items else time.monotonic() - self._active_at

    def mark_active(self) -> None:
        self._active_at = time.monotonic()

    def seal(self, reason: str) -> None:
        """Stops accepting batches. The first reason given is kept."""
        with self._changed:
            self.reason = self.reason or reason
            self._changed.notify_all()

    def remember(self, sequences: Mapping[str, int]) -> None:
        """Marks each producer's latest batch as queued by an earlier trainer, whose reply may not have reached the
        producer.
        """
        with self._changed:
            self._verdicts |= {producer: (sequence, {"status": "queued"}) for producer, sequence in sequences.items()}

    def known_reply(self, producer: str, sequence: int) -> Reply | None:
        """Returns the reply if a send is a repeat or comes after the stream has closed, and None if it is new."""
        with self._changed:
            self._changed.wait_for(lambda: not self._storing)
            latest, verdict = self._verdicts.get(producer, (-1, {}))
            if sequence <= latest:
                self.counters["retries"] += 1
                return verdict if sequence == latest else {"error": "A later batch of this producer came first."}
            return None if self.reason is None else {"status": "closed", "reason": self.reason}

    def refuse(self, producer: str, sequence: int, message: str) -> Reply:
        with self._changed:
            if reply := self.known_reply(producer, sequence):
                return reply
            self.counters["refused"] += 1
            if self.counters["refused"].bit_count() == 1:  # This warns at 1, 2, 4, 8 refusals and so on.
                log.warning("Refused a batch from %r (%d so far): %s", producer, self.counters["refused"], message)
            return self._record_verdict(producer, sequence, {"status": "refused", "reason": message})

    def offer(self, item: StreamItem, size: int, patience: float, store: Callable[[], Place | None]) -> Reply:
        """Queues the batch, waiting up to `patience` seconds for room, and returns the reply for its producer.

        `store` makes the batch durable. It is called for one batch at a time, in the queue's order.
        """
        deadline = time.monotonic() + patience
        with self._changed:
            while not (reply := self.known_reply(item.producer, item.sequence)):
                # An empty queue takes any batch, or one above the byte bound would wait forever.
                if not self._items or (len(self._items) < self._max_batches and self._bytes + size <= self._max_bytes):
                    try:
                        place = self._store_unlocked(store)
                    except OSError as error:
                        problem = f"The trainer cannot store the batch: {error.strerror}. Send it again later."
                        return self.refuse(item.producer, item.sequence, problem)
                    self._items.append((replace(item, place=place), size))
                    self._bytes += size
                    self.counters["batches"] += 1
                    self.counters["rows"] += item.batch.num_rows
                    self.counters["bytes"] += size
                    return self._record_verdict(item.producer, item.sequence, {"status": "queued"})
                if (left := deadline - time.monotonic()) <= 0:
                    return {"status": "full"}
                self._changed.wait(left)
            return reply

    def take(self, timeout: float | None) -> StreamItem | None:
        with self._changed:
            self._changed.wait_for(lambda: self._items or self.ended, timeout)
            if not self._items:
                return None
            item, size = self._items.popleft()
            self._bytes -= size
            self.mark_active()
            self._changed.notify_all()
            return item

    def _store_unlocked(self, store: Callable[[], Place | None]) -> Place | None:
        self._storing = True
        self._changed.release()
        try:
            return store()
        finally:
            self._changed.acquire()
            self._storing = False
            self._changed.notify_all()

    def _record_verdict(self, producer: str, sequence: int, verdict: Reply) -> Reply:
        self._verdicts[producer] = (sequence, verdict)
        self._changed.notify_all()
        return verdict


class Roster:
    """The producers that have connected, each "alive", "closed" or "died". One that only fell silent may come back."""

    def __init__(self, expected: int | None, timeout: float) -> None:
        self._expected = expected
        self._timeout = timeout
        self._states: dict[str, str] = {}
        self._silence: dict[str, float] = {}  # for each live producer, the seconds since its last heartbeat
        self._left: set[str] = set()
        self._lock = threading.Lock()

    def states(self) -> dict[str, str]:
        with self._lock:
            return dict(self._states)

    def heard(self, producer: str) -> int:
        """Records a heartbeat, and returns how many producers have connected so far."""
        with self._lock:
            if producer not in self._left:
                self._states[producer] = "alive"
                self._silence[producer] = 0.0
            return len(self._states)

    def leave(self, producer: str, failed: bool) -> None:
        with self._lock:
            self._states[producer] = "died" if failed else "closed"
            self._silence.pop(producer, None)
            self._left.add(producer)
        if failed:
            log.warning("Producer %r stopped with an error.", producer)

    def age(self, seconds: float) -> None:
        """Adds `seconds` to each live producer's silence, and marks those past the timeout as dead."""
        with self._lock:
            for producer in list(self._silence):
                self._silence[producer] += seconds
                if self._silence[producer] > self._timeout:
                    del self._silence[producer]
                    self._states[producer] = "died"
                    log.warning("Producer %r sent no heartbeat for %g s and counts as dead.", producer, self._timeout)

    def end_reason(self) -> str | None:
        with self._lock:
            if self._silence or self._expected is None or len(self._states) < self._expected:
                return None
            died = list(self._states.values()).count("died")
            return f"{died} of {len(self._states)} producers died, and none is left" if died else "all producers closed"
