"""Counts and samples the values of a label column in the training rows."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError, is_list
from jagline.batches.keys.hashing import uniform

COUNTED_VALUES = 2048
_SAMPLED_ROWS = 2048  # from each microshard
_SAMPLE_SALT = 13
_LISTED_VALUES = 5
_BOOLEANS = {"true": 1, "false": 0}

Value = int | float | str | None


def label_value(value: Any) -> Value:
    """Returns a label in its canonical form, or None if it is missing.

    True, 1.0 and "1" all become 1. Text loses its case, the spaces around it and a final full stop.
    """
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        text = value.strip().removesuffix(".").casefold()
        if text in _BOOLEANS:
            return _BOOLEANS[text]
        try:
            value = int(text) if text.isdecimal() else float(text)
        except ValueError:
            return text or None
    if value is None:
        return None
    if isinstance(value, float):
        if math.isnan(value):
            return None
        return int(value) if value.is_integer() else value
    return int(value) if isinstance(value, int) else str(value)


def numeral(value: Any) -> str | None:
    """Returns text that reads as a number in its original spelling, and None for any other value.

    The spelling matters because "4.1" and "4.10" may name different classes.
    """
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    if not isinstance(text, str) or not isinstance(label_value(text), int | float):
        return None
    text = text.strip().removesuffix(".")
    return None if text.casefold() in _BOOLEANS else text


@dataclass
class LabelProfile:
    """What the training rows hold in a label column. Every value here is in the form that `label_value` gives.

    Attributes:
        counts: The rows of each value, for up to `COUNTED_VALUES` values. Nulls are counted under None.
        spellings: Each value as it was first written.
        numerals: For each number, every text that spelled it.
        samples: For each microshard, its number of rows and a sample of its values.
        complete: Whether `counts` has every value.
    """

    counts: Counter[Value] = field(default_factory=Counter)
    spellings: dict[Value, Any] = field(default_factory=dict)
    numerals: dict[Value, set[str]] = field(default_factory=dict)
    samples: list[tuple[int, list[Value]]] = field(default_factory=list)
    complete: bool = True

    def add(self, array: pa.Array) -> None:
        """Adds the labels of one microshard."""
        if is_list(array.type):
            raise BadValueError("a label must be a single value, not a list.")
        if array.null_count == len(array):
            self.counts[None] += len(array)
            return
        coded = array.dictionary_encode(null_encoding="encode")
        codes = coded.indices.to_numpy()
        counts = np.bincount(codes)
        frequent = np.argsort(-counts, kind="stable")[:COUNTED_VALUES]
        self.complete &= len(frequent) == len(counts)
        for raw, count in zip(coded.dictionary.take(frequent).to_pylist(), counts[frequent].tolist(), strict=True):
            self._count(raw, count)
        drawn = codes[uniform(np.arange(len(codes)), _SAMPLE_SALT) * len(codes) < _SAMPLED_ROWS]
        used, inverse = np.unique(drawn, return_inverse=True)
        values = np.array([label_value(raw) for raw in coded.dictionary.take(used).to_pylist()], object)
        self.samples.append((len(codes), values[inverse].tolist()))

    def _count(self, raw: Any, count: int) -> None:
        value = label_value(raw)
        if value is None or value in self.counts or len(self.counts) < COUNTED_VALUES:
            self.counts[value] += count
            if text := numeral(raw):
                self.numerals.setdefault(value, set()).add(text)
            if isinstance(raw, str):
                self.spellings.setdefault(value, raw.strip())
            else:
                self.spellings.setdefault(value, raw if type(raw) is bool else value)
        else:
            self.complete = False

    @property
    def present(self) -> dict[Any, int]:
        """The counts without the nulls, most frequent first."""
        return {value: count for value, count in self.counts.most_common() if value is not None}

    @property
    def is_numeric(self) -> bool:
        return not any(isinstance(value, str) for value in self.counts)

    def numbers(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the column's numbers and the rows of each. If not all were counted, it estimates from the samples."""
        pairs: list[tuple[Value, float]] = list(self.present.items())
        if not self.complete:
            pairs = [(value, rows / len(values)) for rows, values in self.samples for value in values]
        numbers = np.array([pair for pair in pairs if isinstance(pair[0], int | float)], np.float64).reshape(-1, 2)
        return numbers[:, 0], numbers[:, 1]

    def listed(self, values: Sequence[Value] | None = None) -> str:
        """Returns the first few of these values, or of the most frequent ones, as text for a message."""
        values = list(self.present) if values is None else values
        text = ", ".join(repr(self.spellings[value])[:40] for value in values[:_LISTED_VALUES])
        return f"{text}, ..." if len(values) > _LISTED_VALUES else text
