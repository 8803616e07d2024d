"""Reads and encodes one rank's Kafka partitions on a thread, and queues the batches."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError, offsets_of
from jagline.batches.sources.files import brief
from jagline.batches.sources.plain import rows_only
from jagline.batches.stream.kafka.messages import JsonColumns, Rows, read_message
from jagline.batches.stream.kafka.offsets import Messages, Position
from jagline.batches.stream.kafka.topic import Polled, Topic
from jagline.batches.stream.queue import StreamItem
from jagline.configs.common.errors import UserError
from jagline.configs.data import DataConfig

log = logging.getLogger("jagline")

_NEW_PARTITIONS_SECONDS = 30.0
# After this many warnings, they are logged ever more rarely. Every bad message still gets a receipt.
_NAMED_BAD_MESSAGES = 20


class _Message(NamedTuple):
    offset: int
    rows: Rows | None  # None if it cannot be parsed
    problem: str = ""

    @property
    def kind(self) -> Any:
        """A value that is equal for messages whose rows can share a batch. A bad message shares with none."""
        if isinstance(self.rows, pa.RecordBatch):
            return self.rows.schema
        return self.offset if self.problem else "JSON"


def bad_message(topic: Topic, partition: int, offset: int, problem: str) -> UserError:
    return UserError(
        f"The message at partition {partition}, offset {offset} of {topic.address} is bad. {problem} "
        "data.on_error=skip passes over such messages."
    )


class KafkaInlet:
    """The queue of one rank's batches. Partition `p` belongs to rank `p % ranks`.

    The queue needs no journal, since the broker can deliver its messages again. `ended` is true while its partitions
    are idle. It becomes false again if more arrives, since another rank may still be busy.
    """

    def __init__(self, topic: Topic, data: DataConfig, rank: int, ranks: int) -> None:
        self.validate: Callable[[pa.RecordBatch, bytes], Any] | None = None
        self.reason: str | None = None  # why no more batches are expected
        self.failure: str | None = None  # the error that ends the job once the queued batches are trained
        self._topic = topic
        self._config = data.stream
        self._skips_bad_messages = data.on_error == "skip"
        self._rank = rank
        self._ranks = ranks
        self._items: deque[tuple[StreamItem, int]] = deque()
        self._changed = threading.Condition()
        self._stopped = False
        self._is_idle = False
        self._bad_messages = 0
        self._thread = threading.Thread(target=self._run, name="jagline-kafka", daemon=True)

    def start(self, positions: Mapping[int, Position], ends: Mapping[int, int], json_columns: JsonColumns) -> None:
        """Starts to read.

        `positions` covers all partitions. `ends`, unless it is empty, has the offsets to stop before.
        """
        self._json_columns = json_columns
        self._resumed = {partition: position for partition, position in positions.items() if self._is_ours(partition)}
        self._topic.assign({partition: position.offset for partition, position in self._resumed.items()}, ends)
        self._thread.start()

    def take(self, timeout: float | None = None) -> StreamItem | None:
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._stopped, timeout)
            self._changed.notify_all()
            return self._items.popleft()[0] if self._items else None

    @property
    def ended(self) -> bool:
        with self._changed:
            return self.reason is not None and not self._items

    @property
    def is_dry(self) -> bool:
        """Whether the partitions hold nothing more at the moment."""
        return self._is_idle and not self._items

    def stop(self, reason: str) -> None:
        with self._changed:
            self._stopped = True
            self.reason = reason
            self._items.clear()
            self._changed.notify_all()

    def close(self) -> None:
        self.stop(self.reason or "the trainer stopped consuming")
        if self._thread.is_alive():
            self._thread.join()
        self._topic.close()

    def _is_ours(self, partition: int) -> bool:
        return partition % self._ranks == self._rank

    def _run(self) -> None:
        try:
            self._consume()
        except Exception as error:
            log.debug("Reading from Kafka failed.", exc_info=True)
            with self._changed:
                self.failure = str(error) if isinstance(error, UserError) else f"Reading from Kafka failed: {error!r}"
                self.reason = self.failure
                self._stopped = True
                self._changed.notify_all()

    def _consume(self) -> None:
        topic = self._topic
        active_at = time.monotonic()
        partitions_checked_at = active_at
        idle_limit = self._config.idle_timeout or float("inf")
        while not self._stopped:
            news = topic.poll()
            self._is_idle = topic.is_caught_up and not news
            for partition, polled in news.items():
                for item in self._items_of(partition, polled):
                    self._put(item)
            now = time.monotonic()
            if any(polled.offsets for polled in news.values()):
                active_at = now
            if self._config.kafka.stop_at_end and topic.is_caught_up:
                with self._changed:
                    self.reason = self.reason or "it reached the topic's end (data.stream.kafka.stop_at_end)"
                    self._stopped = True
                    self._changed.notify_all()
            elif self.reason is None and now - active_at > idle_limit:
                self._add_new_partitions()  # This also raises if the silence is because the broker is down.
                active_at = now
                if topic.is_caught_up:
                    self.reason = f"no message came for {idle_limit:g} s (data.stream.idle_timeout)"
            elif now - partitions_checked_at > _NEW_PARTITIONS_SECONDS and not self._config.kafka.stop_at_end:
                with suppress(UserError):  # An outage may pass.
                    self._add_new_partitions()
                partitions_checked_at = time.monotonic()

    def _add_new_partitions(self) -> None:
        known = set(self._topic.partitions)
        if added := [number for number in self._topic.describe()[1] if self._is_ours(number) and number not in known]:
            self._topic.assign(dict.fromkeys(added, 0))

    def _put(self, item: StreamItem) -> None:
        size = item.batch.get_total_buffer_size()

        def has_room() -> bool:
            queued = sum(bytes_held for _, bytes_held in self._items)
            fits = len(self._items) < self._config.queue_batches and queued + size <= self._config.queue_bytes
            return fits or not self._items or self._stopped

        with self._changed:
            self._changed.wait_for(has_room)
            if not self._stopped:
                self._items.append((item, size))
                self.reason = None
                self._changed.notify_all()

    def _items_of(self, partition: int, polled: Polled) -> Iterator[StreamItem]:
        """Yields the polled messages as batches, in the order of their offsets.

        If a run of messages cannot be encoded, it is split around the likely cause, until the bad message is alone.
        """
        messages = [self._parsed(*message) for message in zip(polled.offsets, polled.values, strict=True)]
        messages = [message for message in messages if message.rows is None or len(message.rows)]
        # This is a stack, with the earliest messages on top.
        pending = [list(alike) for _, alike in groupby(messages, lambda message: message.kind)][::-1]
        if not pending:  # Only tombstones or transaction markers came, but the position must still advance.
            yield self._item(partition, [], polled.next_offset, rows_only(0))
        while pending and not self._stopped:
            part = pending.pop()
            next_offset = pending[-1][0].offset if pending else polled.next_offset
            problem = part[0].problem
            if not problem:
                try:
                    yield self._encoded(partition, part, next_offset)
                    continue
                except (ValueError, TypeError, RecursionError, pa.ArrowException) as error:
                    if len(part) > 1:
                        suspect = _suspect_index(part, error)
                        pending += filter(None, [part[suspect + 1 :], part[suspect : suspect + 1], part[:suspect]])
                        continue
                    problem = _problem(error, part[0])
            self._refuse(partition, part[0].offset, problem)
            yield self._item(partition, part, next_offset, rows_only(_row_counts(part)[0]))

    def _parsed(self, offset: int, value: bytes | None) -> _Message:
        try:
            return _Message(offset, [] if value is None else read_message(value, self._config.max_batch_bytes))
        except UserError as error:
            return _Message(offset, None, str(error))

    def _encoded(self, partition: int, part: Sequence[_Message], next_offset: int) -> StreamItem:
        assert self.validate is not None
        contents: list[Any] = [message.rows for message in part]
        if isinstance(contents[0], list):
            batch = self._json_columns.batch([row for rows in contents for row in rows])
        else:
            batch = contents[0] if len(contents) == 1 else pa.concat_batches(contents)
        return self._item(partition, part, next_offset, batch, self.validate(batch, b""))

    def _item(
        self, partition: int, part: Sequence[_Message], next_offset: int, batch: pa.RecordBatch, encoded: Any = None
    ) -> StreamItem:
        offsets = np.array([message.offset for message in part], np.int64)
        resumed = self._resumed.get(partition)
        trained_rows = resumed.trained_rows if resumed and part and part[0].offset == resumed.offset else 0
        place = Messages(partition, offsets, offsets_of(_row_counts(part)), next_offset, trained_rows)
        return StreamItem(batch, b"", f"{self._topic.name}/{partition}", 0, encoded, place, skipped=encoded is None)

    def _refuse(self, partition: int, offset: int, problem: str) -> None:
        if not self._skips_bad_messages:
            raise bad_message(self._topic, partition, offset, problem)
        self._bad_messages += 1
        if self._bad_messages <= _NAMED_BAD_MESSAGES or self._bad_messages.bit_count() == 1:
            message = "Skipping the message at partition %d, offset %d (%d so far on this rank). %s"
            log.warning(message, partition, offset, self._bad_messages, problem)


def _row_counts(part: Sequence[_Message]) -> np.ndarray:
    """Returns each message's number of rows. A message that cannot be parsed counts as one row."""
    return np.array([1 if message.rows is None else len(message.rows) for message in part], np.int64)


def _suspect_index(part: Sequence[_Message], error: Exception) -> int:
    """Returns the index of the message that has the row which the error names, or else of the middle one."""
    if not isinstance(error, BadValueError) or error.row is None:
        return len(part) // 2
    return min(int(np.searchsorted(np.cumsum(_row_counts(part)), error.row, "right")), len(part) - 1)


def _problem(error: Exception, message: _Message) -> str:
    if isinstance(error, BadValueError) and _row_counts([message])[0] == 1:
        error.row = None
    return str(error) if isinstance(error, UserError) else f"Its values cannot be read: {brief(error)}."
