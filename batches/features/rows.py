"""What a feature encodes from, and what it gives back."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError, row_of_entry
from jagline.batches.encode.block import Ragged
from jagline.batches.encode.counts import IdCounts
from jagline.batches.encode.ids import MISSING, IdEncoder
from jagline.batches.encode.statistics import Statistics
from jagline.batches.encode.vocabulary import OOV_ROW
from jagline.batches.keys.hashing import uniform

_OOV_SALT = 100


@dataclass
class Encoded:
    # For each of the feature's fields: a table row (or -1) per row, or a `Ragged` of them if the field is multi-hot.
    fields: Sequence[np.ndarray | Ragged] = ()
    dense: Sequence[np.ndarray] = ()  # [rows] or [rows, n] each, `dense_width` columns in all


@dataclass
class Rows:
    """The raw rows of one call of `Encoder.encode`, with the run's fitted state."""

    columns: Mapping[str, pa.Array]
    row_ids: np.ndarray
    training: bool
    statistics: Statistics
    id_encoders: Mapping[str, IdEncoder]
    id_type: type[np.signedinteger]
    counts: dict[str, IdCounts]

    def __getitem__(self, column: str) -> pa.Array:
        return self.columns[column]

    def fitted(self, column: str, name: str) -> np.ndarray | None:
        """An array that the feature's `fit` returned."""
        return self.statistics.arrays.get(name, {}).get(column)

    def table_rows(self, column: str, ids: pa.Array, lengths: np.ndarray | None = None) -> np.ndarray:
        """The rows of these IDs in the column's table. `lengths` says how many IDs each row of the data has."""
        encoder = self.id_encoders[column]
        found = encoder.encode(ids, self.counts.setdefault(column, IdCounts()))
        if self.training and encoder.oov_rate:
            # The salt is the column's turn among the ID columns, so `Encoder` must keep their order.
            chosen = uniform(self.row_ids, salt=_OOV_SALT + len(self.counts)) < encoder.oov_rate
            found[(chosen if lengths is None else np.repeat(chosen, lengths)) & (found != MISSING)] = OOV_ROW
        return found


@contextmanager
def reading(column: str | None, lengths: np.ndarray | None = None) -> Iterator[None]:
    """Names the column in an error, and turns the index of a list's entry into its row."""
    try:
        yield
    except BadValueError as error:
        if error.column is None:
            error.column = column
            error.row = error.row if lengths is None else row_of_entry(error.row, lengths)
        raise


def check_parallel(lengths: np.ndarray, expected: np.ndarray, other: str) -> None:
    if (differs := lengths != expected).any():
        row = int(differs.argmax())
        raise BadValueError(
            f"the list has {lengths[row]} entries, but {other!r} has {expected[row]}. Parallel lists must "
            f"agree in length.",
            row,
        )
