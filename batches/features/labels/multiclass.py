"""Multi-class labels, which name one of several classes."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError
from jagline.batches.features.labels.base import Label, LabelError, encode_values
from jagline.batches.features.labels.profile import COUNTED_VALUES, LabelProfile, Value, label_value, numeral
from jagline.configs.tasks import TaskConfig


class MulticlassLabel(Label):
    """Encodes a label as the index of its class."""

    keys = frozenset({"classes"})

    def fit(self, profile: LabelProfile) -> tuple[TaskConfig, str]:
        task = self.config
        sorted_values = sorted(profile.present, key=lambda value: (isinstance(value, str), value))
        seen_classes: list[Any] = []
        for value in sorted_values:
            # Texts that spell the same number in different ways, such as "4.1" and "4.10", are different classes.
            numerals = sorted(profile.numerals.get(value, ()))
            seen_classes += numerals if len(numerals) > 1 else [profile.spellings[value]]
        if task.classes is None:
            if not profile.complete:
                raise LabelError(
                    f"has over {COUNTED_VALUES:,} values. If they are amounts, set tasks.{self.name}.type=regression; "
                    f"if classes, list them in tasks.{self.name}.classes."
                )
            task = task.replace(classes=seen_classes)
        classes = task.classes or []
        if len({numeral(name) or label_value(name) for name in classes}) < len(classes):
            raise LabelError(f"has a class twice in tasks.{self.name}.classes, where case does not count.")
        if len(seen_classes) == 1:
            raise LabelError(f"has only one class, {profile.listed()}. Training needs at least two.")
        return task, f"{len(classes)} classes ({profile.listed()})"

    def encode(self, array: pa.Array) -> np.ndarray:
        classes = self.config.classes or []
        by_numeral = {numeral(name): index for index, name in enumerate(classes) if numeral(name)}
        # A number matches a class by its value only if no other class has the same value.
        spellings = Counter(map(label_value, classes))
        by_value = {label_value(name): index for index, name in enumerate(classes) if spellings[label_value(name)] == 1}

        def number_of(value: Value, raw: Any) -> float:
            index = by_numeral.get(numeral(raw) or str(raw), by_value.get(value))
            if value is not None and index is None:
                raise BadValueError(
                    f"the label {raw!r:.60} is not among the task's {len(classes)} classes. Correct it, make it null "
                    f"to leave the row out, or train with every class listed in tasks.{self.name}.classes."
                )
            return np.nan if index is None else index

        return encode_values(array, number_of)
