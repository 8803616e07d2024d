"""Labels as people have them, to 1, 0, or NaN for a row that a task leaves out."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError, is_list
from jagline.configs.data import TaskConfig

_BOOLEANS = {"true": 1, "false": 0}


def label_value(value: Any) -> int | float | str | None:
    """One spelling per label: True, 1.0 and "1" are 1, and text loses its case, its spaces and a final full stop."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        text = value.strip().removesuffix(".").casefold()
        try:
            value = _BOOLEANS[text] if text in _BOOLEANS else float(text)
        except ValueError:
            return text or None
    if isinstance(value, float):
        return None if math.isnan(value) else int(value) if value.is_integer() else value
    return value if value is None else int(value) if isinstance(value, int) else str(value)


def encode_labels(array: pa.Array, task: TaskConfig) -> np.ndarray:
    if is_list(array.type):
        raise BadValueError("a label must be a single value, not a list.")
    missing = np.nan if task.missing == "skip" else 0.0
    if array.null_count == len(array):
        return np.full(len(array), missing, np.float32)
    coded = array.dictionary_encode(null_encoding="encode")
    codes = coded.indices.to_numpy()
    positive, negative = label_value(task.positive), label_value(task.negative)
    targets = np.zeros(len(coded.dictionary), np.float32)
    for code, raw in enumerate(coded.dictionary.to_pylist()):
        value = label_value(raw)
        if value is None or value == positive:
            targets[code] = missing if value is None else 1
        elif negative is not None and value != negative:
            raise BadValueError(
                f"the label {raw!r:.60} is neither {task.positive!r} (positive) nor {task.negative!r} (negative). "
                "Correct it, or make it null to leave the row out.",
                int(np.argmax(codes == code)),
            )
    return targets[codes]
