"""A client that reads a Kafka topic's partitions from given offsets."""

import logging
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from jagline.batches.sources.files import redact
from jagline.configs.common.errors import UserError
from jagline.configs.stream import KafkaConfig
from jagline.configs.yaml_text import read_text

log = logging.getLogger("jagline")

_ADDRESS = re.compile(r"kafka://([^/@?\s]+)/([\w.-]+)/?")
_REPLY_SECONDS = 20.0
_POLL_SECONDS = 0.05
_POLL_BYTES = 2 << 20
_MOST_POLLED = 4096
_WARNING_SECONDS = 60.0
_DEFAULTS = {
    "client.id": "jagline",
    "group.id": "jagline",  # The client needs a group ID, but it joins no group and commits nothing.
    "enable.metrics.push": False,
    "check.crcs": True,
    # The default of a second would starve training each time the client's queue has been full.
    "fetch.queue.backoff.ms": 20,
}
# Each message is trained exactly once only if the client never chooses an offset by itself.
_REQUIRED = {
    "auto.offset.reset": "error",
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "allow.auto.create.topics": False,
}
_LOST_OFFSET = (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE)
_OUTAGES = (KafkaError._TRANSPORT, KafkaError._ALL_BROKERS_DOWN, KafkaError._TIMED_OUT, KafkaError._RESOLVE)


@dataclass
class Polled:
    """Consecutive messages of one partition. A tombstone's value is None."""

    offsets: list[int] = field(default_factory=list)
    values: list[bytes | None] = field(default_factory=list)
    next_offset: int = 0  # the offset after the last message, and after any transaction markers that follow it


class Topic:
    """A client of one topic. It is assigned partitions directly, so no pause in training can make it lose them."""

    def __init__(self, address: str, config: KafkaConfig) -> None:
        if not (match := _ADDRESS.fullmatch(address)):
            raise UserError(
                f"{redact(address)} is not a Kafka address. Write kafka://HOST:PORT/TOPIC, and put credentials and "
                "other settings in the file that data.stream.kafka.properties names."
            )
        self.address = address
        self.name = match[2]
        self._next_offsets: dict[int, int] = {}
        self._ends: Mapping[int, int] = {}
        self._at_end: set[int] = set()
        self._messages_per_poll = 1
        self._last_error = ""
        self._warned_at = time.monotonic()
        settings = _DEFAULTS | _read_properties(config.properties) | _REQUIRED | {"bootstrap.servers": match[1]}
        client_log = logging.getLogger("librdkafka")
        client_log.addHandler(logging.NullHandler())
        try:
            self._client = Consumer(settings | {"error_cb": self._note_error, "logger": client_log})
        except KafkaException as error:
            raise UserError(f"data.stream.kafka.properties: {error.args[0].str()}.") from None

    def describe(self) -> tuple[str | None, list[int]]:
        """Returns the cluster's ID, and the topic's partitions."""
        try:
            cluster = self._client.list_topics(self.name, timeout=_REPLY_SECONDS)
        except KafkaException as error:
            raise self._unreachable(error) from None
        topic = cluster.topics[self.name]
        if topic.error or not topic.partitions:
            reason = topic.error.str() if topic.error else "it has no partition"
            raise UserError(f"Cannot read {self.address}: {reason}. Check the topic's name, and the right to read it.")
        return cluster.cluster_id, sorted(topic.partitions)

    def offset_range(self, partition: int) -> tuple[int, int]:
        """Returns the first offset that the broker still has, and the offset after its last."""
        try:
            watermarks = self._client.get_watermark_offsets(
                TopicPartition(self.name, partition), timeout=_REPLY_SECONDS
            )
        except KafkaException as error:
            raise self._unreachable(error) from None
        return watermarks[0], watermarks[1]

    def missing_offset(self, partition: int, offset: int) -> UserError:
        first, end = self.offset_range(partition)
        cause = "has deleted those before" if offset < first else "ends at"
        return UserError(
            f"Partition {partition} of {self.address} must go on at offset {offset}, but the broker {cause} "
            f"{first if offset < first else end}, so messages are lost. To go on without them, start a new run with "
            "train.warm_start set to this one, and data.stream.kafka.start=earliest or latest."
        )

    def assign(self, offsets: Mapping[int, int], ends: Mapping[int, int] | None = None) -> None:
        """Adds partitions, each to be read from its offset, and up to its end if `ends` gives one."""
        self._next_offsets |= offsets
        self._ends = {**self._ends, **(ends or {})}
        self._client.incremental_assign(
            [TopicPartition(self.name, *partition_and_offset) for partition_and_offset in offsets.items()]
        )

    @property
    def partitions(self) -> list[int]:
        return list(self._next_offsets)

    @property
    def is_caught_up(self) -> bool:
        return len(self._at_end) == len(self._next_offsets)

    def poll(self) -> dict[int, Polled]:
        """Returns what arrives within a moment, by partition: a few megabytes, or a few thousand small messages."""
        by_partition: dict[int, Polled] = {}
        messages: list[Any] = self._client.consume(self._messages_per_poll, _POLL_SECONDS)
        size = 0
        for message in messages:
            error = message.error()
            partition = message.partition()
            if error and error.code() != KafkaError._PARTITION_EOF:
                self._raise_unless_outage(error, partition, by_partition)
                continue
            offset = message.offset()
            end = self._ends.get(partition)
            polled = by_partition.get(partition) or by_partition.setdefault(partition, Polled())
            if error or (end is not None and offset >= end):
                self._at_end.add(partition)
                polled.next_offset = offset if end is None else min(offset, end)
                continue
            self._at_end.discard(partition)
            polled.offsets.append(offset)
            polled.values.append(message.value())
            polled.next_offset = offset + 1
            size += len(message)
        if size:
            # The next poll aims at `_POLL_BYTES`, but grows at most eightfold.
            self._messages_per_poll = min(
                max(_POLL_BYTES * len(messages) // size, 1), 8 * self._messages_per_poll, _MOST_POLLED
            )
        news = {
            partition: polled
            for partition, polled in by_partition.items()
            if polled.next_offset > self._next_offsets[partition]
        }
        self._next_offsets |= {partition: polled.next_offset for partition, polled in news.items()}
        return news

    def close(self) -> None:
        self._client.close()

    def _raise_unless_outage(self, error: KafkaError, partition: int, polled: Mapping[int, Polled]) -> None:
        if error.code() in _LOST_OFFSET and partition in self._next_offsets:
            offset = polled[partition].next_offset if partition in polled else self._next_offsets[partition]
            raise self.missing_offset(partition, offset)
        # Other errors must stop the job. After a bad checksum, for example, the client would skip the messages.
        if error.code() not in _OUTAGES:
            place = f"partition {partition} of " if partition in self._next_offsets else ""
            raise UserError(f"Cannot read {place}{self.address}: {error.str()}.")
        self._note_error(error)

    def _note_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last_error = error.str()
        elif self._next_offsets and time.monotonic() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("No broker of %s answers, and the job waits: %s", self.address, self._last_error)

    def _unreachable(self, error: KafkaException) -> UserError:
        if not self._next_offsets:
            # This delivers the errors that give the cause. With no partition assigned, it cannot consume a message.
            self._client.poll(0)
        reason = self._last_error or error.args[0].str()
        return UserError(
            f"Cannot reach {self.address}: {reason}. Once the broker is there, run the same command again."
        )


def _read_properties(path: str | None) -> dict[str, Any]:
    """Reads librdkafka's settings from a file of `key=value` lines, as kcat does."""
    settings = {}
    for number, line in enumerate(read_text(Path(path).expanduser()).splitlines() if path else (), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            key, equals, value = line.partition("=")
            if not equals:
                raise UserError(f"Line {number} of {path} is not of the form key=value.")
            settings[key.strip()] = value.strip()
    return settings
