"""The task of predicting an amount, in the label's own units."""

from typing import TYPE_CHECKING

from jagline.batches.features.labels.regression import LOG_LINK_LOSSES, RegressionLabel
from jagline.trainer.tasks.base import Task

if TYPE_CHECKING:
    from torch import Tensor

_LARGEST_EXPONENT = 30.0  # keeps a wild row's score, and its gradient, finite in float32


class Regression(RegressionLabel, Task):
    metrics = ("rmse", "mae", "calibration")
    group_metrics = ("ndcg@10",)
    losses = ("squared", "huber", *LOG_LINK_LOSSES)

    @property
    def unit(self) -> float:
        return self.config.unit or 1.0

    def loss(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        import torch.nn.functional as F

        task = self.config
        output = outputs.squeeze(1)
        if task.scale == "log":
            labels = labels.sign() * labels.abs().log1p()
        target = ((labels - (task.offset or 0.0)) / self.unit).to(output.dtype)
        if task.loss == "huber":
            return F.huber_loss(output, target, reduction="none", delta=task.huber_delta or 1.0)
        if task.loss not in LOG_LINK_LOSSES:
            return (output - target).square()
        # The output is clamped, but its gradient passes as if it were not.
        output = output - (output - output.clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)).detach()
        if task.loss == "tweedie":
            return _tweedie_loss(output, target, task.tweedie_power or 1.5)
        # This measures a softmax task too, since given a request's total, the softmax loss is the Poisson loss.
        return _poisson_loss(output, target)

    def link(self, outputs: "Tensor") -> "Tensor":
        task = self.config
        if task.loss in LOG_LINK_LOSSES:
            outputs = outputs.clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT).exp()
        scores = outputs * self.unit + (task.offset or 0.0)
        if task.scale == "log":
            scores = scores.sign() * (scores.abs().clamp(max=2 * _LARGEST_EXPONENT).exp() - 1)
        return scores


def _poisson_loss(log_mean: "Tensor", target: "Tensor") -> "Tensor":
    """Returns half the Poisson deviance. Unlike the log-likelihood, it is 0 for a perfect score."""
    return log_mean.exp() - target * log_mean + target.xlogy(target) - target


def _tweedie_loss(log_mean: "Tensor", target: "Tensor", power: float) -> "Tensor":
    """Returns half the Tweedie deviance, for a power between 1 and 2."""
    low = 1 - power
    high = 2 - power
    return (high * log_mean).exp() / high - target * (low * log_mean).exp() / low + target.pow(high) / (low * high)
