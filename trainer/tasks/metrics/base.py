"""The base classes of metrics, and the rows that they see."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from jagline.trainer.tasks.base import ScoreKind, Task


@dataclass
class Outcomes:
    """Some of one task's labelled rows with the model's results, as a metric gets them. All numbers are float64.

    Attributes:
        labels: `[rows]`, as the task encodes them.
        outputs: `[rows, width]`, the head's outputs, such as logits.
        scores: `[rows, width]`, the outputs after the task's link function.
        weights: `[rows]`, the sample weights. They are all 1, except for a weighted metric.
        groups: `[rows]`, the int64 keys of `data.group`, or None if that is not set.
        shared: A cache for work that several metrics need, such as a sort.

    Example:
        ```python
        import numpy as np

        from jagline.trainer import Outcomes

        scores = np.array([[2.5], [4.0]])
        rows = Outcomes(labels=np.array([3.0, 4.0]), outputs=scores, scores=scores, weights=np.ones(2))
        print(np.average(abs(rows.score - rows.labels), weights=rows.weights))
        ```
    """

    labels: np.ndarray
    outputs: np.ndarray
    scores: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None = None
    shared: dict[Any, Any] = field(default_factory=dict)

    @property
    def score(self) -> np.ndarray:
        """The scores as `[rows]`, for a task that has only one for each row."""
        return self.scores[:, 0]

    def take(self, rows: np.ndarray) -> "Outcomes":
        """Returns the rows with these indices, or those that a boolean mask selects."""
        groups = None if self.groups is None else self.groups[rows]
        return Outcomes(self.labels[rows], self.outputs[rows], self.scores[rows], self.weights[rows], groups)


class Metric(ABC):
    """A figure that is measured over all rows, batch by batch and across ranks.

    Most metrics subclass `SumMetric` or `RowMetric`. One that keeps another kind of state writes `update`, `state`,
    `merge` and `compute`. Name it in the config with `train.metrics=module:Class`.

    Args:
        task: The task to measure.
        k: The cut-off of a metric that is named `NAME@K`.

    Attributes:
        title: What reports call the metric. If it is empty, they use its name.
        higher_is_better: Whether a better model has a higher value. It is None for a figure that describes the data.
        score_kinds: The kinds of task that it can measure.
        needs_groups: Whether it needs `data.group`.
        default_k: The cut-off when the name has none. Setting it makes the metric one that is named `NAME@K`.
        keeps_rows: Whether its memory grows with the rows. Beyond `train.exact_metric_rows`, such a metric is replaced
            by `bounded` or, if it has none, sees only a sample.
        bounded: A metric that approximates this one in constant memory.
        for_lists: The metric that takes this one's place for a model that recommends items.

    Example:
        ```python
        import numpy as np

        from jagline.trainer import Metric


        class WorstError(Metric):
            higher_is_better = False
            worst = 0.0

            def update(self, rows):
                self.worst = np.abs(rows.score - rows.labels).max(initial=self.worst)

            def state(self):
                return np.array([self.worst])

            def merge(self, state):
                self.worst = max(self.worst, state[0])

            def compute(self):
                return float(self.worst)
        ```
    """

    title: ClassVar[str] = ""
    higher_is_better: ClassVar[bool | None] = True
    score_kinds: ClassVar[tuple[ScoreKind, ...]] = ("probability", "amount", "classes")
    needs_groups: ClassVar[bool] = False
    default_k: ClassVar[int | None] = None
    keeps_rows: ClassVar[bool] = False
    bounded: ClassVar["type[Metric] | None"] = None
    for_lists: ClassVar["type[Metric] | None"] = None

    def __init__(self, task: Task, k: int | None = None) -> None:
        self.task = task
        self.k = k or self.default_k or 0

    @classmethod
    def goodness(cls, value: float) -> float:
        """Converts a value of the metric to a figure for which higher is better."""
        return value if cls.higher_is_better else -value

    @abstractmethod
    def update(self, rows: Outcomes) -> None:
        """Adds a batch of rows. It is called at least once, if only with no rows."""

    @abstractmethod
    def state(self) -> np.ndarray:
        """Returns what another rank's `merge` takes. Only its first dimension may differ between ranks."""

    @abstractmethod
    def merge(self, state: np.ndarray) -> None:
        """Adds the rows of another rank, given as the result of its `state`."""

    @abstractmethod
    def compute(self) -> float | None:
        """Returns the metric of all rows so far, or None if they do not define it."""


class SumMetric(Metric):
    """A metric that is a function of sums over the rows, and so needs constant memory.

    A subclass writes `sums`, and also `of_sums` unless the metric is the first sum over the second.

    Example:
        ```python
        from jagline.trainer import SumMetric


        class Overestimates(SumMetric):  # the share of rows whose score is above their label
            higher_is_better = False

            def sums(self, rows):
                return [((rows.score > rows.labels) * rows.weights).sum(), rows.weights.sum()]
        ```
    """

    _sums: Any = 0.0

    @abstractmethod
    def sums(self, rows: Outcomes) -> Any:
        """Computes the sums of one batch, which are then added up across batches and ranks.

        Args:
            rows: The batch, which may be empty.

        Returns:
            A list of numbers or an array, of the same shape for every batch.
        """

    def of_sums(self, sums: np.ndarray) -> float | None:
        """Computes the metric. By default it is the first sum over the second.

        Args:
            sums: The totals of `sums` over all rows.

        Returns:
            The metric, or None if the rows do not define it.
        """
        return float(sums[0] / sums[1]) if sums[1] else None

    def update(self, rows: Outcomes) -> None:
        self.merge(np.asarray(self.sums(rows), np.float64))

    def state(self) -> np.ndarray:
        return np.asarray(self._sums)

    def merge(self, state: np.ndarray) -> None:
        self._sums = self._sums + state

    def compute(self) -> float | None:
        return self.of_sums(self._sums)


class RowMetric(Metric):
    """A metric that needs all rows at once, such as one that sorts them. A subclass writes `of_rows`.

    Example:
        ```python
        import numpy as np

        from jagline.trainer import RowMetric


        class MedianError(RowMetric):
            higher_is_better = False

            def of_rows(self, rows):
                return float(np.median(np.abs(rows.score - rows.labels))) if len(rows.labels) else None
        ```
    """

    keeps_rows = True

    def __init__(self, task: Task, k: int | None = None) -> None:
        super().__init__(task, k)
        self._parts: list[Outcomes] = []

    @abstractmethod
    def of_rows(self, rows: Outcomes) -> float | None:
        """Computes the metric.

        Args:
            rows: All rows, from all batches and ranks.

        Returns:
            The metric, or None if the rows do not define it.
        """

    def update(self, rows: Outcomes) -> None:
        self._parts.append(rows)

    def state(self) -> np.ndarray:
        return np.concatenate([_packed(part) for part in self._parts])

    def merge(self, state: np.ndarray) -> None:
        self._parts.append(self._unpacked(state))

    def compute(self) -> float | None:
        return self.of_rows(self._parts[0] if len(self._parts) == 1 else self._unpacked(self.state()))

    def _unpacked(self, state: np.ndarray) -> Outcomes:
        """Undoes `_packed`."""
        values = state[:, 1:].view(np.float64)
        groups = None if self._parts[0].groups is None else state[:, 0]
        outputs, scores = np.hsplit(values[:, 2:], 2)
        return Outcomes(labels=values[:, 0], outputs=outputs, scores=scores, weights=values[:, 1], groups=groups)


def _packed(rows: Outcomes) -> np.ndarray:
    """Returns the rows as one matrix: the group, the label, the weight, the outputs and the scores.

    The floats are stored as the bits of int64, since a matrix of floats would round the groups' keys.
    """
    values = np.column_stack([rows.labels, rows.weights, rows.outputs, rows.scores]).view(np.int64)
    return np.column_stack([np.zeros(len(values), np.int64) if rows.groups is None else rows.groups, values])
