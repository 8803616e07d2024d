"""What the training rows hold in a label column."""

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
_SAMPLED_ROWS = 2048  # of each microshard
_SAMPLE_SALT = 13
_BOOLEANS = {"true": 1, "false": 0}

Value = int | float | str | None


def label_value(value: Any) -> Value:
    """One spelling per label: True, 1.0 and "1" are 1, and text loses its case, its spaces and a final full stop."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        text = value.strip().removesuffix(".").casefold()
        try:
            value = _BOOLEANS[text] if text in _BOOLEANS else int(text) if text.isdecimal() else float(text)
        except ValueError:
            return text or None
    if isinstance(value, float):
        return None if math.isnan(value) else int(value) if value.is_integer() else value
    return value if value is None else int(value) if isinstance(value, int) else str(value)


def numeral(value: Any) -> str | None:
    """Text that reads as a number, as it is written. As names of classes, "4.1" and "4.10" differ."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    if not isinstance(text, str) or not isinstance(label_value(text), int | float):
        return None
    text = text.strip().removesuffix(".")
    return None if text.casefold() in _BOOLEANS else text


@dataclass
class LabelProfile:
    counts: Counter[Value] = field(default_factory=Counter)  # by `label_value`, for up to COUNTED_VALUES of them
    spellings: dict[Value, Any] = field(default_factory=dict)  # each value as it was first written
    numerals: dict[Value, set[str]] = field(default_factory=dict)  # every text that spells a number
    samples: list[tuple[int, list[Value]]] = field(default_factory=list)  # each microshard's rows, and some values
    complete: bool = True  # whether every value is counted

    def add(self, array: pa.Array) -> None:
        """One microshard's labels."""
        if is_list(array.type):
            raise BadValueError("a label must be a single value, not a list.")
        coded = array.dictionary_encode(null_encoding="encode") if array.null_count < len(array) else None
        if coded is None:
            self.counts[None] += len(array)
            return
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
            self.spellings.setdefault(
                value, raw.strip() if isinstance(raw, str) else raw if type(raw) is bool else value
            )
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
        """Numbers that stand for the column, and how many rows each stands for."""
        pairs: list[tuple[Value, float]] = list(self.present.items())
        if not self.complete:
            pairs = [(value, rows / len(values)) for rows, values in self.samples for value in values]
        numbers = np.array([pair for pair in pairs if isinstance(pair[0], int | float)], np.float64).reshape(-1, 2)
        return numbers[:, 0], numbers[:, 1]

    def listed(self, values: Sequence[Value] | None = None) -> str:
        """For a message: these values, or the most frequent ones."""
        values = list(self.present) if values is None else values
        return ", ".join(repr(self.spellings[value])[:40] for value in values[:5]) + ", ..." * (len(values) > 5)
