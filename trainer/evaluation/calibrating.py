"""Fits a model's calibration to validation rows: Platt scaling, or its like for other tasks."""

import copy
from dataclasses import asdict, dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from jagline.trainer.evaluation.scorer import ScoredBatch, Scorer
from jagline.trainer.tasks.base import Task
from jagline.trainer.tasks.registry import Tasks

_MOST_ROWS = 200_000
_SCRAMBLE = 2_654_435_761
_FEWEST_ROWS = 100
# The weights of priors at no change, so that a few rows move the scores only a little.
_SCALE_PRIOR = 4.0
_SHIFT_PRIOR = 10.0
_FIXED_PRIOR = 1e12
_NEWTON_STEPS = 20
_SMALLEST_GAIN = 1e-3
_MOST_SHIFTS = 16
_SMALLEST_SCALE = 0.01  # keeps the order of the scores


@dataclass
class Fit:
    """A calibration, with one entry for each of the head's outputs."""

    scale: list[float]
    shift: list[float]  # suits the rows that it was fitted to
    served_shift: list[float]  # suits live traffic, and differs if those rows' negatives were sampled


class CalibrationRows:
    """An even sample of the validation rows, which is the same at any world size."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._stride = -(-scorer.examples // _MOST_ROWS)
        self._parts: list[ScoredBatch] = []

    def add(self, batch: ScoredBatch) -> None:
        if self._stride > 1:
            # A multiplicative hash picks the rows, so that a period in the data cannot bias the sample.
            chosen = ((batch.row_ids % 2**31 * _SCRAMBLE >> 16) % self._stride == 0).nonzero()[:, 0]
            batch = ScoredBatch(*(column[chosen] for column in batch))
        self._parts.append(batch)

    def fit(self, sampling_shift: list[float], scales: bool = True) -> Fit:
        """Returns the calibration that suits the sample. All ranks call it, and get the same answer."""
        rows = self._scorer.gathered(self._parts)

        def fitted() -> dict[str, list[float]]:
            tasks = self._scorer.tasks
            return asdict(fit_calibration(tasks, sampling_shift, rows.outputs, rows.labels, rows.weights, scales))

        return Fit(**self._scorer.world.broadcast(fitted))


class _TaskRows(NamedTuple):
    outputs: Tensor
    labels: Tensor
    weights: Tensor  # with a mean of 1

    def loss(self, task: Task, outputs: Tensor) -> Tensor:
        """Returns the weighted sum of the task's loss, if the rows had these outputs."""
        return task.loss(outputs, self.labels) @ self.weights

    def can_calibrate(self) -> bool:
        if len(self.labels) < _FEWEST_ROWS:
            return False
        return bool(self.labels.min() < self.labels.max() and self.outputs.isfinite().all())


def fit_calibration(
    tasks: Tasks, sampling_shift: list[float], outputs: Tensor, labels: Tensor, weights: Tensor, scales: bool = True
) -> Fit:
    """Returns the scale and shift of each of the head's uncalibrated `outputs`. Without `scales`, only shifts move.

    `sampling_shift` is what undoes the sampling of negatives in training.
    """
    fit = Fit([], [], [])
    for task, span, task_labels in zip(tasks, tasks.spans, labels.double().unbind(1), strict=True):
        known = ~(task_labels.isnan() | weights.isnan()) & (weights > 0)
        rows = _TaskRows(
            outputs[known, span].double(), task_labels[known], weights[known].double() / weights[known].mean()
        )
        scale = 1.0
        shift = torch.zeros(task.width, dtype=torch.float64)
        correction = sampling_shift[span][0]
        rows_are_sampled = bool(correction)
        if rows.can_calibrate():
            task = _proper(task)
            if correction:  # Validation rows may have been sampled like the training rows, or be whole.
                rows_are_sampled = bool(rows.loss(task, rows.outputs) <= rows.loss(task, rows.outputs + correction))
            start = 0.0 if rows_are_sampled else correction
            rows = rows._replace(outputs=rows.outputs + start)
            scale, shift = _scale_and_shift(task, rows, _SCALE_PRIOR if scales else _FIXED_PRIOR)
            shift = shift + scale * start
        fit.scale += [scale] * task.width
        fit.shift += shift.tolist()
        fit.served_shift += (shift + correction if rows_are_sampled else shift).tolist()
    return fit


def _proper(task: Task) -> Task:
    """Returns the task with plain cross-entropy, as focal loss is least for scores that are not probabilities."""
    if "bce" in task.losses:
        task = copy.copy(task)
        task.config = task.config.replace(loss="bce")
    return task


@torch.enable_grad()
def _scale_and_shift(task: Task, rows: _TaskRows, scale_prior: float) -> tuple[float, Tensor]:
    """Fits both by Newton's method with backtracking. Scaling about the mean output keeps the two from interacting."""
    outputs = rows.outputs
    centre = outputs.mean(0)
    shifts = task.width if task.width <= _MOST_SHIFTS else 1
    prior = torch.tensor([scale_prior, *[_SHIFT_PRIOR] * shifts], dtype=torch.float64)

    def objective(change: Tensor) -> Tensor:
        calibrated = outputs + change[0] * (outputs - centre) + change[1:]
        return rows.loss(task, calibrated) + prior @ change.square() / 2

    change = torch.zeros_like(prior)  # that of the scale, and then those of the shifts
    for _ in range(_NEWTON_STEPS):
        value = objective(change.requires_grad_())
        (gradient,) = torch.autograd.grad(value, change, create_graph=True)
        hessian = torch.stack([torch.autograd.grad(entry, change, retain_graph=True)[0] for entry in gradient])
        change = change.detach()
        step = torch.linalg.solve_ex(hessian, gradient.detach())[0]
        if not step @ gradient > _SMALLEST_GAIN:
            break
        trials = (change - step / 2**halvings for halvings in range(12))
        better = next((new for new in trials if 1 + new[0] >= _SMALLEST_SCALE and objective(new) < value), None)
        if better is None:
            break
        change = better
    return 1 + change[0].item(), change[1:] - change[0] * centre
