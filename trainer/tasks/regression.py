"""An amount, in the label's own units."""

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
        # Half the deviance, which is 0 for a perfect score, so that the curve can be read.
        output = output - (output - output.clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)).detach()
        if task.loss != "tweedie":  # the softmax is the Poisson loss, given a request's total
            return output.exp() - target * output + target.xlogy(target) - target
        low = 1 - (power := task.tweedie_power or 1.5)
        high = 2 - power
        return (high * output).exp() / high - target * (low * output).exp() / low + target.pow(high) / (low * high)

    def link(self, outputs: "Tensor") -> "Tensor":
        task = self.config
        if task.loss in LOG_LINK_LOSSES:
            outputs = outputs.clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT).exp()
        scores = outputs * self.unit + (task.offset or 0.0)
        if task.scale == "log":
            scores = scores.sign() * (scores.abs().clamp(max=2 * _LARGEST_EXPONENT).exp() - 1)
        return scores
