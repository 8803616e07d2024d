"""Regression labels: amounts such as a rating, a price or a watch time."""

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import floats
from jagline.batches.encode.numeric import signed_log
from jagline.batches.features.labels.base import Label, LabelError, refuse_rows
from jagline.batches.features.labels.profile import LabelProfile
from jagline.configs.tasks import TaskConfig

LOG_LINK_LOSSES = ("poisson", "tweedie", "softmax")
_SKEWED = 2.0  # the skewness of the exponential distribution


class RegressionLabel(Label):
    """Encodes a label as the amount itself.

    The head predicts (label - offset) / unit, where the label is first scaled as `scale` says. The loss applies that
    conversion, so encoded labels keep their own units.
    """

    keys = frozenset({"loss", "scale", "offset", "unit", "huber_delta", "tweedie_power"})

    def fit(self, profile: LabelProfile) -> tuple[TaskConfig, str]:
        task = self.config
        key = f"tasks.{self.name}"
        if texts := [value for value in profile.present if isinstance(value, str)]:
            raise LabelError(f"holds text ({profile.listed(texts)}), and a regression needs numbers. Make it null.")
        values, rows = profile.numbers()
        if not np.isfinite(values).all():
            raise LabelError("holds an infinite value. Make it finite, or null.")
        if len(profile.present) == 1:
            raise LabelError(f"is {profile.listed()} in every row, so there is nothing to learn.")
        mean, deviation = _moments(values, rows)
        if task.loss is None:
            skewness = np.average(((values - mean) / deviation) ** 3, weights=rows)
            is_skewed = skewness > _SKEWED and values.min() >= 0 and min(profile.present) >= 0
            task = task.replace(loss=_default_loss(task, is_skewed))
        if task.loss in LOG_LINK_LOSSES:
            if task.scale == "log":
                raise LabelError(f"has the {task.loss} loss, whose link is a logarithm already. Remove {key}.scale.")
            if values.min() < 0:
                raise LabelError(f"goes down to {values.min():g}, below the 0 that {key}.loss={task.loss} needs.")
            offset = 0.0
            unit = mean
        elif task.scale == "log":
            offset, unit = _moments(signed_log(values), rows)
        else:
            offset = mean
            unit = deviation
        if task.scale == "none":
            offset = 0.0
            unit = 1.0
        task = task.replace(
            scale=task.scale or "standard",
            offset=offset if task.offset is None else task.offset,
            unit=task.unit or unit,
        )
        return task, f"a regression with the {task.loss} loss (mean {mean:.4g}, deviation {deviation:.4g})"

    def encode(self, array: pa.Array) -> np.ndarray:
        values = floats(array).astype(np.float64)
        if self.config.loss in LOG_LINK_LOSSES:
            problem = f"is below the 0 that tasks.{self.name}.loss={self.config.loss} needs"
            refuse_rows(values < 0, values, problem)
        return values


def _default_loss(task: TaskConfig, is_skewed: bool) -> str:
    """Returns the loss that the task's other keys imply, or else the one that suits the label."""
    if task.huber_delta:
        return "huber"
    # Tweedie's log link tames a long tail and still predicts the mean, which the logarithm of the label would not.
    if task.tweedie_power or (is_skewed and task.scale is None):
        return "tweedie"
    return "squared"


def _moments(values: np.ndarray, rows: np.ndarray) -> tuple[float, float]:
    """Returns the mean and the standard deviation of values that each stand for some rows.

    A deviation of 0 becomes 1.
    """
    mean = np.average(values, weights=rows)
    return float(mean), float(np.sqrt(np.average(np.square(values - mean), weights=rows))) or 1.0
