"""The task of predicting a probability, such as that of a click or a conversion."""

from typing import TYPE_CHECKING

from jagline.batches.features.labels.binary import BinaryLabel
from jagline.trainer.tasks.base import Task

if TYPE_CHECKING:
    from torch import Tensor


class Binary(BinaryLabel, Task):
    score_kind = "probability"
    metrics = ("auc", "logloss", "normalized_entropy", "calibration", "positive_rate", "pr_auc", "accuracy")
    group_metrics = ("gauc", "ndcg@10", "recall@10", "mrr@10")
    losses = ("bce", "focal", "softmax")

    @property
    def listwise(self) -> bool:
        return (self.config.loss or self.train.loss) == "softmax"

    def loss(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        import torch.nn.functional as F

        logits = outputs.squeeze(1)
        labels = labels.to(outputs.dtype)
        if (self.config.loss or self.train.loss) != "focal":
            return F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        alpha = self.train.focal_alpha
        gamma = self.train.focal_gamma
        log_p = F.logsigmoid(logits)
        log_not_p = F.logsigmoid(-logits)
        # The focal loss (Lin et al. 2017), with (1 - p) ** gamma and p ** gamma computed from the logs.
        positive_loss = -alpha * labels * (gamma * log_not_p).exp() * log_p
        negative_loss = -(1 - alpha) * (1 - labels) * (gamma * log_p).exp() * log_not_p
        return positive_loss + negative_loss

    def link(self, outputs: "Tensor") -> "Tensor":
        return outputs.sigmoid()
