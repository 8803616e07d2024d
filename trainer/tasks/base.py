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
    """A label, with what the model must put out for it, and how that is trained, read and measured."""

    score_kind: ClassVar[ScoreKind] = "amount"  # tells metrics and reports what a score is
    metrics: ClassVar[tuple[str, ...]] = ("rmse", "mae")  # the first picks the best model
    group_metrics: ClassVar[tuple[str, ...]] = ()  # added when `data.group` is set
    losses: ClassVar[tuple[str, ...]] = ()  # the choices of `tasks.NAME.loss`

    def __init__(self, name: str, config: TaskConfig, train: TrainConfig | None = None) -> None:
        super().__init__(name, config)
        self.train = train or TrainConfig()

    @property
    def width(self) -> int:
        """The head's outputs for this task, and as many scores."""
        return 1

    @property
    def unit(self) -> float:
        """A large difference between two scores. An export's tolerance is a share of it."""
        return 1.0

    @property
    def classes(self) -> list[str]:
        """The name of each score, if there are several."""
        return [str(index) for index in range(self.width)] if self.width > 1 else []

    @abstractmethod
    def loss(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        """[rows], from outputs [rows, width] and encoded labels [rows]. Rows that the task leaves out have label 0."""

    @property
    def listwise(self) -> bool:
        """Whether `request_loss` trains it. `loss` then serves only to calibrate and to measure."""
        return self.config.loss == "softmax"

    def request_loss(self, outputs: "Tensor", labels: "Tensor", known: "Tensor", requests: "Tensor") -> "Tensor":
        """As `loss`, for a batch of whole requests, each in one run of rows. `known` marks the rows with a label."""
        from jagline.trainer.tasks.listwise import softmax_loss

        return softmax_loss(outputs.squeeze(1), (labels / self.unit).to(outputs.dtype), known, requests)

    def link(self, outputs: "Tensor") -> "Tensor":
        """Outputs to scores, both [rows, width]. It becomes part of the ONNX graph."""
        return outputs

    def explained_values(self, outputs: "Tensor") -> "Tensor":
        """Returns what `explain` shares out among the columns: the logit of a probability, or else the score."""
        scores = self.link(outputs)
        return scores if self.score_kind == "amount" else scores.logit(eps=_SMALLEST_PROBABILITY)

    def columns(self, scores: np.ndarray) -> dict[str, np.ndarray | pa.Array]:
        """What `predict` writes for scores [rows, width]."""
        names = [f"score_{name}" for name in self.classes] or ["score"]
        return dict(zip(names, scores.T, strict=True))
