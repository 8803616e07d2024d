"""Fits a model's calibration to validation rows: Platt scaling, or its like for other tasks."""

import copy
from dataclasses import asdict, dataclass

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
    scale: list[float]
    shift: list[float]  # that suits these rows
    served_shift: list[float]  # differs if these rows' negatives were sampled


class CalibrationRows:
    """An even sample of the validation rows, which is the same at any world size."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._stride = -(-scorer.examples // _MOST_ROWS)
        self._parts: list[ScoredBatch] = []

    def add(self, batch: ScoredBatch) -> None:
        if self._stride > 1:
            chosen = ((batch.row_ids % 2**31 * _SCRAMBLE >> 16) % self._stride == 0).nonzero()[:, 0]
            batch = ScoredBatch(*(column[chosen] for column in batch))
        self._parts.append(batch)

    def fit(self, sampling_shift: list[float], scales: bool = True) -> Fit:
        """All ranks call it, and get the same answer."""
        rows = self._scorer.gathered(self._parts)

        def fitted() -> dict[str, list[float]]:
            tasks = self._scorer.tasks
            return asdict(fit_calibration(tasks, sampling_shift, rows.outputs, rows.labels, rows.weights, scales))

        return Fit(**self._scorer.world.broadcast(fitted))


def fit_calibration(
    tasks: Tasks, sampling_shift: list[float], outputs: Tensor, labels: Tensor, weights: Tensor, scales: bool = True
) -> Fit:
    """`outputs` are the head's own. Without `scales`, only the shifts move."""
    fit = Fit([], [], [])
    for task, span, own in zip(tasks, tasks.spans, labels.double().unbind(1), strict=True):
        known = ~(own.isnan() | weights.isnan()) & (weights > 0)
        rows = outputs[known, span].double(), own[known], weights[known].double() / weights[known].mean()
        scale = 1.0
        shift = torch.zeros(task.width, dtype=torch.float64)
        sampling = sampling_shift[span][0]
        sampled = bool(sampling)
        if len(rows[1]) >= _FEWEST_ROWS and rows[1].min() < rows[1].max() and rows[0].isfinite().all():
            task = _proper(task)
            if sampling:  # validation rows may have been sampled like the training rows, or be whole
                as_sampled, as_whole = (task.loss(rows[0] + by, rows[1]) @ rows[2] for by in (0.0, sampling))
                sampled = bool(as_sampled <= as_whole)
            start = sampling * (not sampled)
            scale, shift = _scale_and_shift(task, rows[0] + start, *rows[1:], _SCALE_PRIOR if scales else _FIXED_PRIOR)
            shift = shift + scale * start
        fit.scale += [scale] * task.width
        fit.shift += shift.tolist()
        fit.served_shift += (shift + sampling * sampled).tolist()
    return fit


def _proper(task: Task) -> Task:
    """Focal loss is at its least for scores that are not probabilities."""
    if "bce" in task.losses:
        task = copy.copy(task)
        task.config = task.config.replace(loss="bce")
    return task


@torch.enable_grad()
def _scale_and_shift(
    task: Task, outputs: Tensor, labels: Tensor, weights: Tensor, scale_prior: float
) -> tuple[float, Tensor]:
    """Newton's method with backtracking. It scales about the mean output, so that the two hardly interact."""
    centre = outputs.mean(0)
    shifts = task.width if task.width <= _MOST_SHIFTS else 1
    prior = torch.tensor([scale_prior, *[_SHIFT_PRIOR] * shifts], dtype=torch.float64)

    def objective(change: Tensor) -> Tensor:
        calibrated = outputs + change[0] * (outputs - centre) + change[1:]
        return task.loss(calibrated, labels) @ weights + prior @ change.square() / 2

    change = torch.zeros_like(prior)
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
