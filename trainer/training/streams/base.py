"""What training needs from a stream, whatever carries it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from jagline.batches.planning.receipts import Microshard
from jagline.batches.stream.reader import Portion, StreamReader
from jagline.configs.common.errors import UserError
from jagline.trainer.runtime.distributed import World
from jagline.trainer.training.reserve import Reserve

# How long a rank waits to fill its batch. A rank must never wait for good: the producer may be blocked on another.
FILL_SECONDS = 0.2
TOLD_TO_STOP = "the trainer was told to stop"


class Stream(ABC):
    """All ranks call `sample`, `listen`, `checkpoint` and `gathered` together. `stored` is a `Progress.stream`."""

    def __init__(self, reader: StreamReader, world: World) -> None:
        self.reader = reader
        self.reserve: Reserve | None = None  # the publishing gate's, if it has no validation rows
        self._world = world

    def follow(self, parent: Mapping[str, Any]) -> None:  # noqa: B027 (only a stream that can be read again needs it)
        """Tells a warm start, before anything else, the `Progress.stream` of its parent."""

    @abstractmethod
    def sample(self) -> Any:
        """On rank 0, the first rows to infer features from, as a table or with a table's `len` and `slice`."""

    @abstractmethod
    def listen(self, stored: Mapping[str, Any]) -> None:
        """Lets rows flow to `reader`, from the stored position on. Later calls do nothing."""

    @abstractmethod
    def advance(self, portion: Portion) -> None:
        """Notes that the portion is trained or skipped. Those of one place come in order."""

    @abstractmethod
    def leases(self, portion: Portion) -> Iterator[tuple[Microshard, int, int]]:
        """For receipts: each piece of the stream that the portion touches, and the range of it that it covers."""

    @abstractmethod
    def checkpoint(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The next `Progress.stream`."""

    @abstractmethod
    def close(self) -> None: ...

    def patience(self, others_are_busy: bool) -> float:
        """How many seconds this rank waits to fill its next batch."""
        return FILL_SECONDS

    @property
    def failure(self) -> str | None:
        """Why the job cannot go on, once this rank has received all the rows before that."""
        return None

    def gathered(self, batches: list[pa.RecordBatch]) -> pa.Table | None:
        """On rank 0, the batches of all ranks as one table."""
        parts = self._world.gather_bytes(_serialized(self._joined(batches)))
        return self._joined([pa.ipc.open_stream(part).read_all() for part in parts]) if parts else None

    def _joined(self, parts: list[Any]) -> pa.Table:
        try:
            return pa.concat_tables([pa.table(part) for part in parts] or [pa.table({})], promote_options="permissive")
        except pa.ArrowException as error:
            raise UserError(
                f"The stream's first batches disagree: {error}. Set data.stream.sample to a file."
            ) from None


def _serialized(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())
