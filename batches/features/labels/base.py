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
    """Raised by a task's `fit` to refuse the training labels.

    The user sees the message after the words "The label 'NAME' in the training rows of FILE", so write it as the rest
    of that sentence.

    Example:
        ```python
        from jagline.batches import LabelError


        def fit(self, profile):  # a method of your Task
            if not profile.is_numeric:
                raise LabelError("holds text, and a percentile needs numbers.")
            return self.config, "the 90th percentile"
        ```
    """


class Label(ABC):
    """Checks and encodes one task's label column.

    Threads share one instance, so it must hold no state beyond its config.

    Attributes:
        keys: The keys of `tasks.NAME` that apply to this type, besides `label`, `type` and `weight`.
    """

    keys: ClassVar[frozenset[str]] = frozenset({"options"})

    def __init__(self, name: str, config: TaskConfig) -> None:
        self.name = name
        self.config = config

    def fit(self, profile: LabelProfile) -> tuple[TaskConfig, str]:
        """Checks the training labels, and fills in the keys that the config leaves unset.

        Args:
            profile: The counts of the label's values in the training rows.

        Returns:
            The completed config, and a few words for the log on how the label is read.

        Raises:
            LabelError: If the task cannot be learned from these labels.
        """
        return self.config, str(self.config.type)

    @abstractmethod
    def encode(self, array: pa.Array) -> np.ndarray:
        """Encodes labels as numbers.

        Args:
            array: The label column of some rows.

        Returns:
            One float for each row, or NaN where the task leaves the row out.

        Raises:
            BadValueError: If a label is not valid.
        """


def encode_values(array: pa.Array, number_of: Callable[[Value, Any], float]) -> np.ndarray:
    """Encodes labels by calling `number_of(label_value(raw), raw)` once for each distinct value."""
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
    """Raises a `BadValueError` for the first row that is marked `wrong`, if there is one."""
    if wrong.any():
        row = int(wrong.argmax())
        raise BadValueError(
            f"the label {values[row]:g} {problem}. Correct it, or make it null to leave the row out.", row
        )
