"""A topic, and the client that reads its partitions from given offsets."""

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
    "group.id": "jagline",  # the client needs one, but no group is joined and nothing is committed
    "enable.metrics.push": False,
    "check.crcs": True,
    "fetch.queue.backoff.ms": 20,  # the usual second would starve training each time the client's queue has been full
}
# Each message trains once only if the client never chooses an offset by itself.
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
    """Messages that follow each other in one partition. A tombstone's value is None."""

    offsets: list[int] = field(default_factory=list)
    values: list[bytes | None] = field(default_factory=list)
    next_offset: int = 0  # past the last one, and past any markers of transactions after it


class Topic:
    """One client. Partitions are assigned to it by hand, so no pause in training can make it lose them."""

    def __init__(self, address: str, config: KafkaConfig) -> None:
        if not (match := _ADDRESS.fullmatch(address)):
            raise UserError(
                f"{redact(address)} is not a Kafka address. Write kafka://HOST:PORT/TOPIC, and put credentials and "
                "other settings in the file that data.stream.kafka.properties names."
            )
        self.address = address
        self.name = match[2]
        self._next: dict[int, int] = {}
        self._ends: Mapping[int, int] = {}
        self._at_end: set[int] = set()
        self._polled_count = 1
        self._trouble = ""
        self._warned_at = time.monotonic()
        settings = _DEFAULTS | _read_properties(config.properties) | _REQUIRED | {"bootstrap.servers": match[1]}
        client_log = logging.getLogger("librdkafka")
        client_log.addHandler(logging.NullHandler())
        try:
            self._client = Consumer(settings | {"error_cb": self._note_trouble, "logger": client_log})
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
        """The first offset that the broker still has, and the one after its last."""
        try:
            found = self._client.get_watermark_offsets(TopicPartition(self.name, partition), timeout=_REPLY_SECONDS)
        except KafkaException as error:
            raise self._unreachable(error) from None
        return found[0], found[1]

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
        self._next |= offsets
        self._ends = {**self._ends, **(ends or {})}
        self._client.incremental_assign([TopicPartition(self.name, *place) for place in offsets.items()])

    @property
    def partitions(self) -> list[int]:
        return list(self._next)

    @property
    def is_caught_up(self) -> bool:
        return len(self._at_end) == len(self._next)

    def poll(self) -> dict[int, Polled]:
        """By partition, what arrives within a moment: a few megabytes, or a few thousand small messages."""
        found: dict[int, Polled] = {}
        messages: list[Any] = self._client.consume(self._polled_count, _POLL_SECONDS)
        size = 0
        for message in messages:
            error = message.error()
            partition = message.partition()
            if error and error.code() != KafkaError._PARTITION_EOF:
                self._raise_unless_passing(error, partition, found)
                continue
            offset = message.offset()
            end = self._ends.get(partition)
            polled = found.get(partition) or found.setdefault(partition, Polled())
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
            self._polled_count = min(max(_POLL_BYTES * len(messages) // size, 1), 8 * self._polled_count, _MOST_POLLED)
        news = {partition: polled for partition, polled in found.items() if polled.next_offset > self._next[partition]}
        self._next |= {partition: polled.next_offset for partition, polled in news.items()}
        return news

    def close(self) -> None:
        self._client.close()

    def _raise_unless_passing(self, error: KafkaError, partition: int, found: Mapping[int, Polled]) -> None:
        if error.code() in _LOST_OFFSET and partition in self._next:
            offset = found[partition].next_offset if partition in found else self._next[partition]
            raise self.missing_offset(partition, offset)
        if error.code() not in _OUTAGES:  # after a bad checksum, for one, the client would pass over the messages
            place = f"partition {partition} of " if partition in self._next else ""
            raise UserError(f"Cannot read {place}{self.address}: {error.str()}.")
        self._note_trouble(error)

    def _note_trouble(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._trouble = error.str()
        elif self._next and time.monotonic() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("No broker of %s answers, and the job waits: %s", self.address, self._trouble)

    def _unreachable(self, error: KafkaException) -> UserError:
        if not self._next:
            self._client.poll(0)  # delivers the errors that say why, and can take no message away
        reason = self._trouble or error.args[0].str()
        return UserError(
            f"Cannot reach {self.address}: {reason}. Once the broker is there, run the same command again."
        )


def _read_properties(path: str | None) -> dict[str, Any]:
    """librdkafka's settings as `key=value` lines, which is the file that kcat takes."""
    settings = {}
    for number, line in enumerate(read_text(Path(path).expanduser()).splitlines() if path else (), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            key, equals, value = line.partition("=")
            if not equals:
                raise UserError(f"Line {number} of {path} is not of the form key=value.")
            settings[key.strip()] = value.strip()
    return settings
