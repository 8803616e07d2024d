"""One of several classes."""

from typing import Any

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError
from jagline.batches.features.labels.base import Label, LabelError, encode_values
from jagline.batches.features.labels.profile import COUNTED_VALUES, LabelProfile, Value, label_value
from jagline.configs.tasks import TaskConfig


class MulticlassLabel(Label):
    """A row's label is the index of its class."""

    keys = frozenset({"classes"})

    def fit(self, profile: LabelProfile) -> tuple[TaskConfig, str]:
        task, counts = self.config, profile.present
        if task.classes is None:
            if not profile.complete:
                raise LabelError(
                    f"has over {COUNTED_VALUES:,} values. If they are amounts, set tasks.{self.name}.type=regression; "
                    f"if classes, list them in tasks.{self.name}.classes."
                )
            ordered = sorted(counts, key=lambda value: (isinstance(value, str), value))
            task = task.replace(classes=[profile.spellings[value] for value in ordered])
        classes = task.classes or []
        if len(set(map(label_value, classes))) < len(classes):
            raise LabelError(f"has a class twice in tasks.{self.name}.classes, where case does not count.")
        if len(counts) == 1:
            raise LabelError(f"has only one class, {profile.listed()}. Training needs at least two.")
        return task, f"{len(classes)} classes ({profile.listed()})"

    def encode(self, array: pa.Array) -> np.ndarray:
        indices = {label_value(spelling): index for index, spelling in enumerate(self.config.classes or [])}

        def number_of(value: Value, raw: Any) -> float:
            if value is not None and value not in indices:
                raise BadValueError(
                    f"the label {raw!r:.60} is not among the task's {len(indices)} classes. Correct it, make it null "
                    f"to leave the row out, or train with every class listed in tasks.{self.name}.classes."
                )
            return np.nan if value is None else indices[value]

        return encode_values(array, number_of)
