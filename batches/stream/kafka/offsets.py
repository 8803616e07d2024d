"""Where training stands in a topic, and where a batch's rows lie in it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from jagline.configs.common.versions import check_format

FORMAT = 1


class Position(NamedTuple):
    offset: int  # of the first message that is not wholly trained
    trained_rows: int = 0  # of that message


@dataclass
class Offsets:
    """What a checkpoint stores. It knows nothing of ranks, so any number of them can go on from it."""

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


@dataclass(frozen=True, eq=False)
class Messages:
    """The messages of one partition whose rows make up a batch."""

    partition: int
    offsets: np.ndarray
    starts: np.ndarray  # each message's first row in the batch, and then the batch's length
    next_offset: int
    trained_rows: int = 0  # of the first message, which the checkpoint that the run resumed from has already

    def position(self, stop: int) -> Position:
        """Where the partition stands once the batch's rows up to `stop` are trained."""
        number = int(np.searchsorted(self.starts, stop, "right")) - 1
        if number == len(self.offsets):
            return Position(self.next_offset)
        return Position(int(self.offsets[number]), stop - int(self.starts[number]))

    def stretches(self, start: int, stop: int) -> Iterator[tuple[int | None, int, int, int]]:
        """The batch's rows `start:stop` as receipts name them, each time as an offset, a size and a range.

        A message of several rows gives its offset, its size and a range of its rows. Messages of one row each are too
        many for a receipt each, so those that follow each other give None, their number and a range of offsets.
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
                yield None, end - begin, offset, offset + end - begin
            else:
                yield offset, size, max(start - row, 0), min(stop - row, size)
