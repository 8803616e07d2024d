"""Records how far training has come in a topic, and which messages a batch's rows came from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from jagline.configs.common.versions import check_format

FORMAT = 1


class Position(NamedTuple):
    offset: int  # the offset of the first message that is not wholly trained
    trained_rows: int = 0  # how many rows of that message are trained


@dataclass
class Offsets:
    """The positions that a checkpoint stores. They are by partition, so any number of ranks can resume from them."""

    cluster: str | None = None
    topics: dict[str, dict[int, Position]] = field(default_factory=dict)

    @staticmethod
    def from_dict(stored: Mapping[str, Any] | None) -> "Offsets":
        if not stored:
            return Offsets()
        check_format(stored["format"], FORMAT, "The checkpoint's position in Kafka")
        topics = {
            topic: {int(partition): Position(*position) for partition, position in positions.items()}
            for topic, positions in stored["topics"].items()
        }
        return Offsets(stored["cluster"], topics)

    def to_dict(self) -> dict[str, Any]:
        topics = {
            topic: {str(partition): list(position) for partition, position in sorted(positions.items())}
            for topic, positions in self.topics.items()
        }
        return {"format": FORMAT, "cluster": self.cluster, "topics": topics}


class Stretch(NamedTuple):
    """Rows that share a receipt: part of one message of several rows, or consecutive messages of one row each."""

    offset: int | None  # the one message's offset, or None for consecutive messages
    size: int  # the number of that message's rows, or of messages
    start: int  # `start:stop` is a range of that message's rows, or of offsets
    stop: int


@dataclass(frozen=True, eq=False)
class Messages:
    """The messages of one partition whose rows make up a batch."""

    partition: int
    offsets: np.ndarray
    starts: np.ndarray  # each message's first row in the batch, and then the batch's length
    next_offset: int
    trained_rows: int = 0  # how many rows of the first message were trained before the run resumed

    def position(self, stop: int) -> Position:
        """Returns the partition's position once the batch's rows up to `stop` are trained."""
        number = int(np.searchsorted(self.starts, stop, "right")) - 1
        if number == len(self.offsets):
            return Position(self.next_offset)
        return Position(int(self.offsets[number]), stop - int(self.starts[number]))

    def stretches(self, start: int, stop: int) -> Iterator[Stretch]:
        """Divides the batch's rows `start:stop` for receipts.

        Messages of one row are too many to get a receipt each.
        """
        first, last = np.searchsorted(self.starts, [start, stop - 1], "right") - 1
        offsets = self.offsets[first : last + 1]
        starts = self.starts[first : last + 2]
        sizes = np.diff(starts)
        follows = (np.diff(offsets) == 1) & (sizes[1:] == 1) & (sizes[:-1] == 1)
        edges = [0, *(np.flatnonzero(~follows) + 1).tolist(), len(offsets)]
        for begin, end in pairwise(edges):
            offset = int(offsets[begin])
            row = int(starts[begin])
            size = int(sizes[begin])
            if size == 1:
                yield Stretch(None, end - begin, offset, offset + end - begin)
            else:
                yield Stretch(offset, size, max(start - row, 0), min(stop - row, size))
