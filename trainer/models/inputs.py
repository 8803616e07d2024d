"""What a head is built from (`Shapes`) and called with (`Inputs`)."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

TIME_BUCKETS = 64


@dataclass(frozen=True)
class SequenceShape:
    """The sizes of one sequence, such as a user's clicks, as a head finds them in `Shapes.sequences`.

    Attributes:
        name: The sequence's name in the config.
        columns: The names of its embedded columns.
        candidates: For each embedded column, the index of a field that shares its table, or None.
        numbers: The number of its float columns.
        max_length: The most events that a row can have.
        timed: Whether its events have times.
        ordered: Whether it is known which end is the newest.

    Example:
        ```python
        from jagline.trainer.models import SequenceShape

        clicks = SequenceShape("clicks", ("item",), (0,), numbers=1, max_length=50, timed=True, ordered=True)
        event_width = len(clicks.columns) * 16 + clicks.numbers
        ```
    """

    name: str
    columns: tuple[str, ...]
    candidates: tuple[int | None, ...]
    numbers: int
    max_length: int
    timed: bool
    ordered: bool


@dataclass(frozen=True)
class Shapes:
    """The sizes of a head's inputs and outputs. Every head that scores rows gets them in its constructor.

    Attributes:
        fields: The names of the embedded features, in the order of `Inputs.fields`.
        dim: The width of an embedding.
        dense: The number of dense values.
        sequences: The sizes of each sequence.
        tasks: The tasks' names.
        widths: Each task's number of outputs: 1, or its number of classes. By default all are 1.
        binary: Whether each task's output is the logit of a probability. By default all are.

    Example:
        ```python
        from torch import nn

        from jagline.trainer.models import Shapes

        shapes = Shapes(fields=("user", "item"), dim=16, dense=3, sequences=(), tasks=("click",))
        layer = nn.Linear(len(shapes.fields) * shapes.dim + shapes.dense, shapes.outputs)
        ```
    """

    fields: tuple[str, ...]
    dim: int
    dense: int
    sequences: tuple[SequenceShape, ...]
    tasks: tuple[str, ...]
    widths: tuple[int, ...] = ()
    binary: tuple[bool, ...] = ()

    def __post_init__(self) -> None:
        # The class is frozen, so a plain assignment would raise.
        object.__setattr__(self, "widths", self.widths or (1,) * len(self.tasks))
        object.__setattr__(self, "binary", self.binary or (True,) * len(self.tasks))

    @property
    def outputs(self) -> int:
        """The width of a head's result, which has each task's outputs in turn."""
        return sum(self.widths)


@dataclass
class Events:
    """One sequence of a batch, without padding: the events of row 0, then those of row 1, and so on.

    A row's events come newest first. Only a `Retriever` gets them oldest first.

    Attributes:
        embeddings: `[events, columns, dim]`, with zeros where an entry is missing.
        numbers: `[events, numbers]`, the float columns.
        time_buckets: `[events]`, the bucket of each event's age. It is below 64, and 0 where the time is unknown.
        lengths: `[batch]`, each row's number of events.
        rows: `[events]`, the row that each event belongs to.
        positions: `[events]`, each event's position in its row, from 0.
        host_lengths: `lengths` as an array that can be read without waiting for the GPU. It is None while exporting.

    Example:
        ```python
        def summed(events):  # each row's sum of its events' embeddings
            flat = events.embeddings.flatten(1)
            return flat.new_zeros(len(events.lengths), flat.shape[1]).index_add(0, events.rows, flat)
        ```
    """

    embeddings: Tensor
    numbers: Tensor
    time_buckets: Tensor
    lengths: Tensor
    rows: Tensor
    positions: Tensor
    host_lengths: np.ndarray | None = None


@dataclass
class Inputs:
    """One batch of embedded features, which is the argument of a head's `forward`.

    Attributes:
        fields: `[batch, fields, dim]`, with zeros where a field is missing.
        dense: `[batch, dense]`, the dense values.
        sequences: The events of each sequence, in the order of `Shapes.sequences`.

    Example:
        ```python
        import torch

        from jagline.trainer.models import Inputs

        inputs = Inputs(fields=torch.randn(8, 2, 16), dense=torch.randn(8, 3), sequences=[])
        features = torch.cat([inputs.fields.flatten(1), inputs.dense], 1)
        ```
    """

    fields: Tensor
    dense: Tensor
    sequences: list[Events]
