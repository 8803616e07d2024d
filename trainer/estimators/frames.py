"""Turns the arrays and frames that scikit-learn passes around into rows with named columns."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.utils import check_array

from jagline.batches.sources.objects import as_table, is_table, materialised
from jagline.configs.common.errors import UserError
from jagline.configs.contract import Contract
from jagline.configs.section import folded


class Frame:
    """The `X` of an estimator's method: an array, or anything that jagline reads as a table.

    Attributes:
        width: The number of columns.
        names: The columns' names as distinct strings, or None if the columns are only numbered.
    """

    def __init__(self, X: Any, estimator: Any) -> None:
        self._given = X
        if not is_table(X) or hasattr(X, "to_frame"):  # `check_array` has the usual error for a Series
            self._data = _checked_array(X, estimator)
        elif _comes_from(X, "pandas"):
            self._data = X
        else:
            self._data = _as_arrow(X)
        self.width: int = self._data.shape[1]
        labels = self._column_labels()
        self.names = None if labels == list(range(self.width)) else _distinct_names(labels)

    def __len__(self) -> int:
        return len(self._data)

    def rows(self, names: Sequence[str]) -> Any:
        """Returns the rows in a form that jagline reads, with the columns called `names`."""
        data = self._data
        if isinstance(data, pa.Table):
            return data.rename_columns(names)
        if not isinstance(data, np.ndarray):
            return data.set_axis(names, axis="columns")
        if data.dtype == object:  # A column may mix types, which jagline reads from dicts and Arrow refuses.
            return [dict(zip(names, row, strict=True)) for row in data.tolist()]
        return pa.table([pa.array(column, from_pandas=True) for column in data.T], names)

    def table(self, names: Sequence[str], skipped: dict[str, str]) -> pa.Table:
        """Returns `rows` as an Arrow table. Columns that Arrow cannot hold go into `skipped`, with the reason."""
        return as_table(self.rows(names), Contract(), skipped)

    def in_same_library(self, table: pa.Table) -> Any:
        """Returns a table with one row for each of this frame's as a pandas or Polars frame, if this is one."""
        if _comes_from(self._given, "pandas"):
            return table.to_pandas().set_axis(self._given.index)
        if _comes_from(self._given, "polars"):
            import polars

            return polars.from_arrow(table)
        return table

    def _column_labels(self) -> list[Any]:
        if isinstance(self._data, np.ndarray):
            return list(range(self.width))
        return list(self._data.column_names if isinstance(self._data, pa.Table) else self._data.columns)


def unused_name(name: str, taken: Collection[str]) -> str:
    """Returns `name`, with as many underscores appended as jagline needs to tell it from the `taken` names."""
    spellings = set(map(folded, taken))
    while folded(name) in spellings:
        name += "_"
    return name


def _distinct_names(labels: Sequence[Any]) -> list[str]:
    """Returns a name for each column. The levels of a MultiIndex are joined, and a repeated name gets a suffix."""
    texts = ["_".join(map(str, label)) if isinstance(label, tuple) else str(label) for label in labels]
    names: dict[str, None] = {}
    for position, text in enumerate(texts):
        name = text or f"x{position}"
        if name in names or not text:
            name = unused_name(name, [*names, *texts])
        names[name] = None
    return list(names)


def _checked_array(X: Any, estimator: Any) -> np.ndarray:
    if isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U":
        X = np.array(X, dtype=object)  # NumPy would turn the numbers into strings too
    return check_array(X, dtype=None, ensure_all_finite=False, estimator=estimator, input_name="X")


def _as_arrow(X: Any) -> pa.Table:
    skipped: dict[str, str] = {}
    table = as_table(materialised(X), Contract(), skipped)
    for column, reason in skipped.items():
        raise UserError(f"Column {column!r} cannot be used: {reason}.")
    return table


def _comes_from(X: Any, library: str) -> bool:
    return any(kind.__module__.partition(".")[0] == library for kind in type(X).__mro__)
