"""Training from a Kafka topic. The checkpoint holds each partition's offset, so the run needs no journal."""

import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import pyarrow as pa

from jagline.batches.encode.arrays import is_list
from jagline.batches.planning.receipts import Microshard
from jagline.batches.stream.kafka.inlet import KafkaInlet
from jagline.batches.stream.kafka.messages import JsonColumns
from jagline.batches.stream.kafka.offsets import Offsets, Position
from jagline.batches.stream.kafka.sample import JsonLines, first_rows
from jagline.batches.stream.kafka.topic import Topic
from jagline.batches.stream.reader import Portion, StreamReader
from jagline.configs.common.errors import UserError
from jagline.configs.run import RunConfig
from jagline.trainer.runtime.distributed import World
from jagline.trainer.training.streams.base import FILL_SECONDS, Stream

log = logging.getLogger("jagline")


class KafkaStream(Stream):
    def __init__(self, config: RunConfig, world: World, cleanup: ExitStack) -> None:
        self._data = config.data
        self._cleanup = cleanup
        self._topic = self._client()
        self._inlet = KafkaInlet(self._topic, config.data, world.rank, world.size)
        cleanup.callback(self._inlet.close)
        super().__init__(StreamReader(self._inlet, config), world)
        self._parent = Offsets()
        self._offsets: Offsets | None = None
        self._ends: dict[int, int] = {}
        self._advanced: dict[int, Position] = {}  # of this rank's partitions
        self._listening = False

    def follow(self, parent: Mapping[str, Any]) -> None:
        self._parent = Offsets.from_dict(parent.get("kafka"))

    def sample(self) -> pa.Table | JsonLines | None:
        positions = self._positions({})
        if not self._world.is_rank_zero:
            return None
        folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="jagline-kafka-")))
        with closing(self._client()) as topic:
            return first_rows(topic, positions, self._ends, self._data, folder)

    def listen(self, stored: Mapping[str, Any]) -> None:
        positions = self._positions(stored)
        if not self._listening:
            self._listening = True
            reader = self.reader
            json_columns = JsonColumns(*reader.sent_columns(), reader.config.data.ignore, reader.contract)
            self._inlet.start(positions, self._ends, json_columns)

    def advance(self, portion: Portion) -> None:
        self._advanced[portion.place.partition] = portion.place.position(portion.stop)

    def leases(self, portion: Portion) -> Iterator[tuple[Microshard, int, int]]:
        for offset, size, start, stop in portion.place.stretches(portion.start, portion.stop):
            if offset is None:
                yield Microshard(portion.producer, start, size), start, stop
            else:
                yield Microshard(f"{portion.producer}/{offset}", 0, size), start, stop

    def checkpoint(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        positions = self._positions(stored)
        parts = self._world.all_gather([self._inlet.reason, list(self._advanced.items())])
        positions |= {partition: Position(*position) for _, advanced in parts for partition, position in advanced}
        assert self._offsets is not None
        ended = parts[0][0] if all(reason for reason, _ in parts) else None
        return {**stored, "ended": ended, "kafka": self._offsets.to_dict()}

    def close(self) -> None:
        self._inlet.stop(self._inlet.reason or "the trainer stopped consuming")

    def patience(self, others_are_busy: bool) -> float:
        """Returns no wait for a rank whose partitions are quiet, as it must not slow down those with a backlog."""
        return 0 if others_are_busy and self._inlet.is_dry else FILL_SECONDS

    @property
    def failure(self) -> str | None:
        return self._inlet.failure if self.reader.has_received_all else None

    def _joined(self, parts: list[Any]) -> pa.Table:
        """Joins the parts. A column that is text in some of them becomes text in all, which the contract can read."""
        tables = [pa.table(part) for part in parts]
        kinds: dict[str, set[pa.DataType]] = {}
        for field in (field for table in tables for field in table.schema):
            kinds.setdefault(field.name, set()).add(field.type)
        texts = {name for name, found in kinds.items() if found & {pa.string(), pa.list_(pa.string())}}

        def unified(field: pa.Field) -> pa.Field:
            text = pa.list_(pa.string()) if is_list(field.type) else pa.string()
            return field.with_type(text) if field.name in texts else field

        return super()._joined([table.cast(pa.schema(map(unified, table.schema))) for table in tables])

    def _client(self) -> Topic:
        return Topic(self._data.train[0], self._data.stream.kafka)

    def _positions(self, stored: Mapping[str, Any]) -> dict[int, Position]:
        """Returns each partition's position as of the last checkpoint. On the first call, rank 0 asks the broker."""
        if self._offsets is None:
            offsets, ends = self._world.broadcast(lambda: self._beginning(Offsets.from_dict(stored.get("kafka"))))
            self._offsets = Offsets.from_dict(offsets)
            self._ends = dict(ends) if self._data.stream.kafka.stop_at_end else {}
        return self._offsets.topics[self._topic.name]

    def _beginning(self, offsets: Offsets) -> tuple[dict[str, Any], list[tuple[int, int]]]:
        """Returns the offsets to start at, and where each partition ends now."""
        topic = self._topic
        start = self._data.stream.kafka.start
        cluster, partitions = topic.describe()
        ranges = {partition: topic.offset_range(partition) for partition in partitions}
        if offsets.topics and offsets.cluster != cluster:
            raise UserError(
                f"The run has offsets of the Kafka cluster {offsets.cluster}, and {topic.address} is {cluster}. "
                "Start a new run, with train.warm_start set to this one."
            )
        known = offsets.topics.get(topic.name)
        if known is None and start is None and self._parent.cluster == cluster:
            known = self._parent.topics.get(topic.name)
        if known is None:
            positions = {
                partition: Position(end if start == "latest" else first) for partition, (first, end) in ranges.items()
            }
        else:  # a partition that was added since is read from its beginning
            positions = dict.fromkeys(partitions, Position(0)) | known
        for partition, position in positions.items():
            if partition not in ranges:
                raise UserError(f"{topic.address} has lost its partition {partition}, so it has been made anew.")
            if not ranges[partition][0] <= position.offset <= ranges[partition][1]:
                raise topic.missing_offset(partition, position.offset)
        backlog = sum(ranges[partition][1] - position.offset for partition, position in positions.items())
        log.info("Reading %s: %d partition(s), with %s messages waiting.", topic.address, len(ranges), f"{backlog:,}")
        if len(ranges) < self._world.size:
            log.warning("The topic has fewer partitions than the job has ranks, so some ranks get no rows.")
        begun = Offsets(cluster, offsets.topics | {topic.name: positions})
        return begun.to_dict(), [(partition, end) for partition, (_, end) in ranges.items()]
