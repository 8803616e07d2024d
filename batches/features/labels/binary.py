"""Binary labels: two values, a rule that divides many values in two, or a probability."""

from typing import Any

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError, floats
from jagline.batches.features.labels.base import Label, LabelError, encode_values, refuse_rows
from jagline.batches.features.labels.profile import LabelProfile, Value, label_value
from jagline.configs.tasks import TaskConfig

_POSITIVE_WORDS = {"yes", "y", "t", "positive", "pos", "click", "clicked", "converted", "conversion", "bought", "liked"}
_NEGATIVE_WORDS = {"no", "n", "f", "negative", "neg", "none", "not", "non"}
_MOST_STRAY_VALUES = 5
_BINARY_SHARE = 0.95


class BinaryLabel(Label):
    keys = frozenset({"positive", "negative", "threshold", "soft", "missing", "loss", "negative_rate"})

    def fit(self, profile: LabelProfile) -> tuple[TaskConfig, str]:
        task = self.config
        counts = profile.present
        if sum([task.positive is not None, task.threshold is not None, bool(task.soft)]) > 1:
            raise LabelError(f"has several rules. Set one of positive, threshold and soft under tasks.{self.name}.")
        if (task.threshold is not None or task.soft) and not profile.is_numeric:
            raise LabelError(f"holds text ({profile.listed()}), but tasks.{self.name} has a rule for numbers.")
        numbers, rows = profile.numbers()
        if task.positive is None and task.threshold is None and not task.soft:
            in_unit_range = profile.is_numeric and numbers.min() >= 0 and numbers.max() <= 1
            soft = in_unit_range and (numbers % 1).any() and task.soft is None and not has_strays(profile)
            task = task.replace(soft=True) if soft else self._with_two_values(profile)
        if task.soft:
            return task, f"soft, between 0 and 1 (mean {np.average(numbers, weights=rows):.3g})"
        if task.threshold is not None:
            rule = f"{task.threshold:g} or more"
            positives = rows[numbers >= task.threshold].sum()
            labelled = rows.sum()
        else:
            rule = " or ".join(map(repr, _as_list(task.positive)))
            labelled = sum(counts.values())
            positives = sum(counts.get(value, 0) for value in _label_values(task.positive))
        if task.missing == "negative":
            labelled += profile.counts[None]
        if positives in (0, labelled):
            key = "positive" if task.threshold is None else "threshold"
            raise LabelError(
                f"has only one class: {rule} is positive, and it holds {profile.listed()}. "
                f"Check tasks.{self.name}.{key}."
            )
        return task, f"{rule} is positive ({positives / labelled:.1%} of rows)"

    def _with_two_values(self, profile: LabelProfile) -> TaskConfig:
        """Returns the config with the column's two values as `positive` and `negative`, or refuses the column."""
        task = self.config
        counts = profile.present
        key = f"tasks.{self.name}"
        if len(counts) == 1:
            raise LabelError(f"has only one class, {profile.listed()}. Training needs positive and negative rows.")
        negatives = _label_values(task.negative)
        positive = _positive_value(counts, negatives) if len(counts) <= 2 else None
        if positive is None:
            other_tasks = f"{key}.type=multiclass"
            if profile.is_numeric:
                other_tasks += f", {key}.type=regression for amounts, or {key}.soft=true for probabilities"
            raise LabelError(
                f"is not binary: it holds {profile.listed()}. Use 0/1, -1/1, booleans or two strings, or name the "
                f"positive values with {key}.positive=VALUE. For another kind of task, set {other_tasks}."
            )
        negative = next(value for value in counts if value != positive)
        return task.replace(positive=profile.spellings[positive], negative=profile.spellings[negative])

    def encode(self, array: pa.Array) -> np.ndarray:
        task = self.config
        missing_label = np.nan if task.missing == "skip" else 0.0
        if task.soft or task.threshold is not None:
            values = floats(array)
            if task.soft:
                refuse_rows((values < 0) | (values > 1), values, "is not between 0 and 1")
            labels = values if task.threshold is None else values >= values.dtype.type(task.threshold)
            return np.where(np.isnan(values), missing_label, labels).astype(np.float32)
        positives = _label_values(task.positive)
        negatives = _label_values(task.negative)

        def number_of(value: Value, raw: Any) -> float:
            if value is not None and negatives and value not in positives | negatives:
                raise BadValueError(
                    f"the label {raw!r:.60} is neither {task.positive!r} (positive) nor {task.negative!r} (negative). "
                    "Correct it, or make it null to leave the row out."
                )
            return missing_label if value is None else value in positives

        return encode_values(array, number_of)


def has_strays(profile: LabelProfile) -> bool:
    """Returns whether the label is 0/1 or -1/1, apart from a few rare values that are then probably mistakes."""
    counts = profile.present
    binary_rows = sum(count for value, count in counts.items() if value in (-1, 0, 1))
    return len(counts) <= 2 + _MOST_STRAY_VALUES and 1 in counts and binary_rows >= _BINARY_SHARE * sum(counts.values())


def _as_list(setting: Any) -> list[Any]:
    if setting is None:
        return []
    return setting if isinstance(setting, list) else [setting]


def _label_values(setting: Any) -> set[Value]:
    return set(map(label_value, _as_list(setting)))


def _positive_value(counts: dict[Any, int], negatives: set[Value]) -> Any:
    """Returns which of a label's two values means positive, or None if that cannot be told.

    Of two words that give no hint, the rarer one is positive.
    """
    common, rare = counts
    if negatives:
        remaining = counts.keys() - negatives
        return remaining.pop() if len(remaining) == 1 else None
    if set(counts) in ({0, 1}, {-1, 1}):
        return 1
    if not all(isinstance(value, str) for value in counts):
        return None
    for value, other in ((rare, common), (common, rare)):
        first_word_of_other = other.replace("_", " ").replace("-", " ").split(" ")[0]
        if value in _POSITIVE_WORDS or first_word_of_other in _NEGATIVE_WORDS:
            return value
    return max(counts) if counts[common] == counts[rare] else rare
