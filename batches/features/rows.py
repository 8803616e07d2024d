"""The input and the result of `Feature.encode`, and helpers that say where a bad value is."""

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
    """What `Feature.encode` returns.

    Attributes:
        fields: One array for each of the feature's `fields`. It holds each row's index into the field's table, or -1
            where the value is missing. A multi-hot field has a `Ragged` of such indices instead.
        dense: Arrays of shape `[rows]` or `[rows, n]`, with `dense_width` columns in all.

    Example:
        ```python
        import numpy as np

        from jagline.batches import Encoded

        prices = np.array([4.0, 250.0, np.nan])
        price_band = np.where(np.isnan(prices), -1, prices > 100)
        encoded = Encoded(fields=[price_band], dense=[np.nan_to_num(np.log1p(prices))])
        ```
    """

    fields: Sequence[np.ndarray | Ragged] = ()
    dense: Sequence[np.ndarray] = ()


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
        """Returns the array that the column's feature stored under `name` in `fit`, or None if it stored none."""
        return self.statistics.arrays.get(name, {}).get(column)

    def table_rows(self, column: str, ids: pa.Array, lengths: np.ndarray | None = None) -> np.ndarray:
        """Returns each ID's row in the column's table.

        For a list column, `ids` holds the entries end to end, and `lengths` says how many of them each row has.
        """
        encoder = self.id_encoders[column]
        table_rows = encoder.encode(ids, self.counts.setdefault(column, IdCounts()))
        if self.training and encoder.oov_rate:
            # No rare ID trains this table's out-of-vocabulary row, so a few random rows do. The salt is the column's
            # position among the ID columns, which is why `Encoder` must keep their order.
            hidden = uniform(self.row_ids, salt=_OOV_SALT + len(self.counts)) < encoder.oov_rate
            if lengths is not None:
                hidden = np.repeat(hidden, lengths)
            table_rows[hidden & (table_rows != MISSING)] = OOV_ROW
        return table_rows


@contextmanager
def reading(column: str | None, lengths: np.ndarray | None = None) -> Iterator[None]:
    """Adds the column's name to a `BadValueError` that is raised inside.

    With `lengths`, the error's position is that of a list's entry, and is converted to that entry's row.
    """
    try:
        yield
    except BadValueError as error:
        if error.column is None:
            error.column = column
            error.row = error.row if lengths is None else row_of_entry(error.row, lengths)
        raise


def check_parallel(lengths: np.ndarray, expected: np.ndarray, other: str) -> None:
    """Checks that each row's list is as long as the one in the parallel column named `other`."""
    if (differs := lengths != expected).any():
        row = int(differs.argmax())
        raise BadValueError(
            f"the list has {lengths[row]} entries, but {other!r} has {expected[row]}. Parallel lists must "
            f"agree in length.",
            row,
        )
