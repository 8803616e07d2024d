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
    """The base class of streams.

    All ranks call `sample`, `listen`, `checkpoint` and `gathered` together. A `stored` argument is a `Progress.stream`.
    """

    def __init__(self, reader: StreamReader, world: World) -> None:
        self.reader = reader
        self.reserve: Reserve | None = None  # the publishing gate's, if it has no validation rows
        self._world = world

    def follow(self, parent: Mapping[str, Any]) -> None:  # noqa: B027 (only a stream that can be read again needs it)
        """Takes the `Progress.stream` of a warm start's parent. It is called before any other method."""

    @abstractmethod
    def sample(self) -> Any:
        """Returns on rank 0 the first rows, to infer features from. They have a table's `len` and `slice`."""

    @abstractmethod
    def listen(self, stored: Mapping[str, Any]) -> None:
        """Lets rows flow to `reader`, from the stored position on. Later calls do nothing."""

    @abstractmethod
    def advance(self, portion: Portion) -> None:
        """Notes that the portion is trained or skipped. The portions of one partition or journal come in order."""

    @abstractmethod
    def leases(self, portion: Portion) -> Iterator[tuple[Microshard, int, int]]:
        """Yields each piece of the stream that the portion touches, with the start and stop of the rows covered."""

    @abstractmethod
    def checkpoint(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the `Progress.stream` to store now."""

    @abstractmethod
    def close(self) -> None: ...

    def patience(self, others_are_busy: bool) -> float:
        """Returns how many seconds this rank waits to fill its next batch."""
        return FILL_SECONDS

    @property
    def failure(self) -> str | None:
        """Why the job cannot go on, once this rank has received all the rows before that."""
        return None

    def gathered(self, batches: list[pa.RecordBatch]) -> pa.Table | None:
        """Returns on rank 0 the batches of all ranks as one table."""
        parts = self._world.gather_bytes(serialized(self._joined(batches)))
        return self._joined([pa.ipc.open_stream(part).read_all() for part in parts]) if parts else None

    def _joined(self, parts: list[Any]) -> pa.Table:
        try:
            return pa.concat_tables([pa.table(part) for part in parts] or [pa.table({})], promote_options="permissive")
        except pa.ArrowException as error:
            raise UserError(
                f"The stream's first batches disagree: {error}. Set data.stream.sample to a file."
            ) from None


def serialized(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())
