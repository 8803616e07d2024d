"""The base class of labels."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError, is_list
from jagline.batches.features.labels.profile import LabelProfile, Value, label_value
from jagline.configs.tasks import TaskConfig


class LabelError(Exception):
    """What is wrong with the training labels, as the rest of a sentence that begins "The label ..."."""


class Label(ABC):
    """Instances hold no state beyond their config, and are shared between threads."""

    keys: ClassVar[frozenset[str]] = frozenset({"options"})  # those of `tasks.NAME` that apply, besides the common ones

    def __init__(self, name: str, config: TaskConfig) -> None:
        self.name = name
        self.config = config

    def fit(self, profile: LabelProfile) -> tuple[TaskConfig, str]:
        """The config with its gaps filled, and a clause for the log. Raise `LabelError` to refuse the labels."""
        return self.config, str(self.config.type)

    @abstractmethod
    def encode(self, array: pa.Array) -> np.ndarray:
        """One float per row, NaN where the task leaves the row out. Raise `BadValueError` for a wrong value."""


def encode_values(array: pa.Array, number_of: Callable[[Value, Any], float]) -> np.ndarray:
    """Calls `number_of` once per distinct value, with its `label_value` and the value as written."""
    if is_list(array.type):
        raise BadValueError("a label must be a single value, not a list.")
    if array.null_count == len(array):
        return np.full(len(array), number_of(None, None), np.float32)
    coded = array.dictionary_encode(null_encoding="encode")
    codes = coded.indices.to_numpy()
    numbers = np.zeros(len(coded.dictionary), np.float32)
    for code, raw in enumerate(coded.dictionary.to_pylist()):
        try:
            numbers[code] = number_of(label_value(raw), raw)
        except BadValueError as error:
            error.row = int(np.argmax(codes == code))
            raise
    return numbers[codes]


def refuse_rows(wrong: np.ndarray, values: np.ndarray, problem: str) -> None:
    if wrong.any():
        row = int(wrong.argmax())
        raise BadValueError(
            f"the label {values[row]:g} {problem}. Correct it, or make it null to leave the row out.", row
        )
