"""The task of predicting the next item, out of the whole catalogue."""

from typing import TYPE_CHECKING

from jagline.batches.features.labels.retrieval import NextItemLabel
from jagline.trainer.tasks.base import Task

if TYPE_CHECKING:
    from torch import Tensor


class Retrieval(NextItemLabel, Task):
    """Its outputs are the target's score, and then the sampled negatives' scores with their log-Q correction."""

    score_kind = "list"
    metrics = ("ndcg@10", "recall@10", "hit_rate@10", "mrr@10", "coverage@10")

    def loss(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        """Returns the sampled softmax loss. The target is always among the candidates, so it needs no correction."""
        import torch.nn.functional as F

        return F.cross_entropy(outputs, labels.long(), reduction="none")
