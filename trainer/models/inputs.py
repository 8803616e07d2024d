"""What a head is built from (`Shapes`) and called with (`Inputs`)."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

TIME_BUCKETS = 64


@dataclass(frozen=True)
class SequenceShape:
    name: str
    columns: tuple[str, ...]  # the embedded columns
    candidates: tuple[int | None, ...]  # per embedded column, a field that shares its table
    numbers: int  # float columns
    max_length: int
    timed: bool
    ordered: bool  # False when nobody knows which end is the newest


@dataclass(frozen=True)
class Shapes:
    fields: tuple[str, ...]
    dim: int
    dense: int
    sequences: tuple[SequenceShape, ...]
    tasks: tuple[str, ...]
    widths: tuple[int, ...] = ()  # each task's outputs: 1, or its number of classes
    binary: tuple[bool, ...] = ()  # whether each task's output is the logit of a probability

    def __post_init__(self) -> None:
        vars(self).update(widths=self.widths or (1,) * len(self.tasks), binary=self.binary or (True,) * len(self.tasks))

    @property
    def outputs(self) -> int:
        """The width of a head's result, which has each task's outputs in turn."""
        return sum(self.widths)


@dataclass
class Events:
    """One sequence of a batch, jagged: the events of row 0, newest first, then those of row 1, and so on."""

    embeddings: Tensor  # [events, columns, dim]; zeros where an entry is missing
    numbers: Tensor  # [events, numbers]
    time_buckets: Tensor  # [events], below TIME_BUCKETS; 0 where the time is unknown
    lengths: Tensor  # [batch]
    rows: Tensor  # [events]: the row that each event belongs to
    positions: Tensor  # [events]: 0 for a row's newest event
    host_lengths: np.ndarray | None = None  # `lengths` without waiting for the GPU; None while exporting


@dataclass
class Inputs:
    fields: Tensor  # [batch, fields, dim]; zeros where a field is missing
    dense: Tensor  # [batch, dense]
    sequences: list[Events]  # in the order of `Shapes.sequences`
