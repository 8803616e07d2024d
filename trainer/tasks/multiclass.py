"""The task of predicting a probability for each of several classes."""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from jagline.batches.features.labels.multiclass import MulticlassLabel
from jagline.trainer.tasks.base import Task

if TYPE_CHECKING:
    from torch import Tensor


class Multiclass(MulticlassLabel, Task):
    score_kind = "classes"
    metrics = ("logloss", "accuracy")

    @property
    def width(self) -> int:
        return len(self.classes)

    @property
    def classes(self) -> list[str]:
        return [str(value) for value in self.config.classes or []]

    def loss(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        return -outputs.log_softmax(1).gather(1, labels.long()[:, None]).squeeze(1)

    def link(self, outputs: "Tensor") -> "Tensor":
        return outputs.softmax(1)

    def columns(self, scores: np.ndarray) -> dict[str, np.ndarray | pa.Array]:
        """Returns `prediction`, which is the likeliest class as the label writes it, and then each class's score."""
        values = self.config.classes or []
        have_one_type = len(set(map(type, values))) == 1
        names = pa.array(values if have_one_type else self.classes)
        return {"prediction": names.take(scores.argmax(1)), **super().columns(scores)}
