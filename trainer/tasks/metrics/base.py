"""The base classes of metrics, and the rows that they see."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from jagline.trainer.tasks.base import ScoreKind, Task


@dataclass
class Outcomes:
    """One task's labelled rows, all in float64."""

    labels: np.ndarray  # [rows], as the task encodes them
    outputs: np.ndarray  # [rows, width]: the head's, such as logits
    scores: np.ndarray  # [rows, width]: after the task's link
    weights: np.ndarray  # [rows]: all 1, except for a weighted metric
    groups: np.ndarray | None = None  # [rows] of int64 keys, from `data.group`
    shared: dict[Any, Any] = field(default_factory=dict)  # work that several metrics need, such as a sort

    @property
    def score(self) -> np.ndarray:
        """[rows], for a task with one."""
        return self.scores[:, 0]

    def take(self, rows: np.ndarray) -> "Outcomes":
        groups = None if self.groups is None else self.groups[rows]
        return Outcomes(self.labels[rows], self.outputs[rows], self.scores[rows], self.weights[rows], groups)


class Metric(ABC):
    """Subclass `SumMetric` or `RowMetric`, unless the state is of another kind."""

    title: ClassVar[str] = ""  # for people. The name when empty
    higher_is_better: ClassVar[bool | None] = True  # None: it says nothing about the model
    score_kinds: ClassVar[tuple[ScoreKind, ...]] = ("probability", "amount", "classes")
    needs_groups: ClassVar[bool] = False
    default_k: ClassVar[int | None] = None  # set for a metric that is named `NAME@K`
    # Past `train.exact_metric_rows`, a metric that keeps rows gives way to `bounded`, or else sees a sample of groups.
    keeps_rows: ClassVar[bool] = False
    bounded: ClassVar["type[Metric] | None"] = None
    for_lists: ClassVar["type[Metric] | None"] = None  # what its name means for retrieval

    def __init__(self, task: Task, k: int | None = None) -> None:
        self.task = task
        self.k = k or self.default_k or 0

    @classmethod
    def goodness(cls, value: float) -> float:
        """Higher is better."""
        return value if cls.higher_is_better else -value

    @abstractmethod
    def update(self, rows: Outcomes) -> None:
        """Called at least once, if only with no rows."""

    @abstractmethod
    def state(self) -> np.ndarray:
        """What another rank's `merge` takes. Only its first dimension may differ between ranks."""

    @abstractmethod
    def merge(self, state: np.ndarray) -> None: ...

    @abstractmethod
    def compute(self) -> float | None:
        """None where the rows do not define it."""


class SumMetric(Metric):
    """A function of sums over the rows."""

    _sums: Any = 0.0

    @abstractmethod
    def sums(self, rows: Outcomes) -> Any:
        """A list of numbers, or an array."""

    def of_sums(self, sums: np.ndarray) -> float | None:
        """By default, the first sum over the second."""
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
    """A function of all rows at once."""

    keeps_rows = True

    def __init__(self, task: Task, k: int | None = None) -> None:
        super().__init__(task, k)
        self._parts: list[Outcomes] = []

    @abstractmethod
    def of_rows(self, rows: Outcomes) -> float | None: ...

    def update(self, rows: Outcomes) -> None:
        self._parts.append(rows)

    def state(self) -> np.ndarray:
        return np.concatenate([_packed(part) for part in self._parts])

    def merge(self, state: np.ndarray) -> None:
        self._parts.append(self._unpacked(state))

    def compute(self) -> float | None:
        return self.of_rows(self._parts[0] if len(self._parts) == 1 else self._unpacked(self.state()))

    def _unpacked(self, state: np.ndarray) -> Outcomes:
        values = state[:, 1:].view(np.float64)
        groups = None if self._parts[0].groups is None else state[:, 0]
        outputs, scores = np.hsplit(values[:, 2:], 2)
        return Outcomes(values[:, 0], outputs, scores, values[:, 1], groups)


def _packed(rows: Outcomes) -> np.ndarray:
    """As the bits of int64, so that no group's key is rounded."""
    values = np.column_stack([rows.labels, rows.weights, rows.outputs, rows.scores]).view(np.int64)
    return np.column_stack([np.zeros(len(values), np.int64) if rows.groups is None else rows.groups, values])
