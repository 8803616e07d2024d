"""The base class of tasks. Tasks import no torch until they compute, so that a command can check its input first."""

from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
import pyarrow as pa

from jagline.batches.features.labels.base import Label
from jagline.configs.run import TrainConfig
from jagline.configs.tasks import TaskConfig

if TYPE_CHECKING:
    from torch import Tensor

ScoreKind = Literal["probability", "amount", "classes", "list"]
_SMALLEST_PROBABILITY = 1e-15


class Task(Label):
    """What a model predicts: how a label is encoded, trained on, turned into scores and measured.

    A subclass writes `encode` and `loss`, and is chosen with `tasks.NAME.type=module:Class`. Threads share one
    instance, so it must hold no state beyond its config.

    Args:
        name: The task's name in the config.
        config: Its section of the config, `tasks.NAME`.
        train: The `train` section.

    Attributes:
        score_kind: What a score is, which tells metrics and reports how to treat it: an `amount`, a `probability`, the
            probabilities of `classes`, or a `list` of items.
        metrics: The names of the metrics to measure. The first picks the best model.
        group_metrics: The metrics that are added when `data.group` is set.
        losses: The values that `tasks.NAME.loss` may have.

    Example:
        ```python
        from jagline.trainer import Task


        class Percentile(Task):  # predicts the label's 90th percentile
            metrics = ("loss", "mae")

            def encode(self, array):
                return array.cast("float32").to_numpy(zero_copy_only=False)  # NaN leaves a row out

            def loss(self, outputs, labels):
                errors = labels - outputs[:, 0]
                return errors * (0.9 - (errors < 0).float())
        ```
    """

    score_kind: ClassVar[ScoreKind] = "amount"
    metrics: ClassVar[tuple[str, ...]] = ("rmse", "mae")
    group_metrics: ClassVar[tuple[str, ...]] = ()
    losses: ClassVar[tuple[str, ...]] = ()

    def __init__(self, name: str, config: TaskConfig, train: TrainConfig | None = None) -> None:
        super().__init__(name, config)
        self.train = train or TrainConfig()

    @property
    def width(self) -> int:
        """The number of the head's outputs that this task takes, which is also its number of scores."""
        return 1

    @property
    def unit(self) -> float:
        """The scale of a score. An export's tolerance is a share of it."""
        return 1.0

    @property
    def classes(self) -> list[str]:
        """The name of each score, if there are several."""
        return [str(index) for index in range(self.width)] if self.width > 1 else []

    @abstractmethod
    def loss(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        """Computes each row's loss.

        Args:
            outputs: The head's outputs for this task, as `[rows, width]`.
            labels: What `encode` returned, as `[rows]`. A row that the task leaves out has 0, and does not count.

        Returns:
            The losses, as `[rows]`.
        """

    @property
    def listwise(self) -> bool:
        """Whether `request_loss` trains this task. `loss` then serves only to calibrate and to measure."""
        return self.config.loss == "softmax"

    def request_loss(self, outputs: "Tensor", labels: "Tensor", known: "Tensor", requests: "Tensor") -> "Tensor":
        """Computes each row's loss in a batch of whole requests. By default it is a softmax within each request.

        Args:
            outputs: The head's outputs for this task, as `[rows, width]`.
            labels: What `encode` returned, as `[rows]`.
            known: Whether each row has a label.
            requests: The key of each row's request. The rows of one request lie next to each other.

        Returns:
            The losses, as `[rows]`.
        """
        from jagline.trainer.tasks.listwise import softmax_loss

        return softmax_loss(outputs.squeeze(1), (labels / self.unit).to(outputs.dtype), known, requests)

    def link(self, outputs: "Tensor") -> "Tensor":
        """Turns the head's outputs into scores. It becomes part of the ONNX graph, and by default changes nothing.

        Args:
            outputs: The head's outputs for this task, as `[rows, width]`.

        Returns:
            The scores, in the same shape.
        """
        return outputs

    def explained_values(self, outputs: "Tensor") -> "Tensor":
        """Returns what `explain` shares out among the columns: the logit of a probability, or else the score."""
        scores = self.link(outputs)
        return scores if self.score_kind == "amount" else scores.logit(eps=_SMALLEST_PROBABILITY)

    def columns(self, scores: np.ndarray) -> dict[str, np.ndarray | pa.Array]:
        """Chooses the columns that `predict` writes.

        Args:
            scores: What `link` returned, as `[rows, width]`.

        Returns:
            The columns by name. By default that is `score`, or `score_CLASS` for each class.
        """
        return dict(zip(score_names(self), scores.T, strict=True))


def score_names(task: Task) -> list[str]:
    """Returns a column name for each of the task's scores."""
    return [f"score_{name}" for name in task.classes] or ["score"]
