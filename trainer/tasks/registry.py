"""Finds a task's class by its type, and holds a model's tasks side by side."""

from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.common.registry import Registry
from jagline.configs.run import RunConfig
from jagline.trainer.tasks.base import Task, score_names

if TYPE_CHECKING:
    from torch import Tensor

TASKS = Registry[Task](
    "task type",
    {
        "binary": "jagline.trainer.tasks.binary:Binary",
        "regression": "jagline.trainer.tasks.regression:Regression",
        "multiclass": "jagline.trainer.tasks.multiclass:Multiclass",
        "retrieval": "jagline.trainer.tasks.retrieval:Retrieval",
    },
)


class Tasks:
    """A model's tasks, in the config's order.

    The head's outputs are one matrix with each task's columns in turn, and so are the scores. `spans` has each task's
    slice of those columns.
    """

    def __init__(self, config: RunConfig) -> None:
        self._tasks = [_task(name, config) for name in config.tasks]
        self.names = tuple(config.tasks)
        self.widths = tuple(task.width for task in self._tasks)
        self.width = sum(self.widths)
        self.spans = [slice(end - width, end) for width, end in zip(self.widths, accumulate(self.widths), strict=True)]
        self.column_names = list(self.columns(np.zeros((0, self.width))))

    def __iter__(self) -> Iterator[Task]:
        return iter(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)

    def __getitem__(self, index: int) -> Task:
        return self._tasks[index]

    def link(self, outputs: "Tensor") -> "Tensor":
        """Turns the head's outputs into scores, by each task's link function."""
        import torch

        if len(self._tasks) == 1:
            return self._tasks[0].link(outputs)
        return torch.cat([task.link(outputs[:, span]) for task, span in zip(self, self.spans, strict=True)], 1)

    def scores(self, outputs: "Tensor") -> np.ndarray:
        """Returns the scores in float64, in which different outputs do not round to the same score."""
        return self.link(outputs.cpu().double()).numpy()

    def explained_values(self, outputs: "Tensor") -> np.ndarray:
        """Returns each score's logit, or a regression's value, in float64."""
        outputs = outputs.cpu().double()
        by_task = [task.explained_values(outputs[:, span]).numpy() for task, span in zip(self, self.spans, strict=True)]
        return np.concatenate(by_task, axis=1)

    def columns(self, scores: np.ndarray) -> dict[str, np.ndarray | pa.Array]:
        """Returns the columns that `predict` writes for these scores."""
        columns: dict[str, np.ndarray | pa.Array] = {}
        for task, span in zip(self, self.spans, strict=True):
            for plain_name, values in task.columns(scores[:, span]).items():
                name = self.column_name(plain_name, task)
                if name in columns:
                    raise UserError(f"Two scores would both be written as {name!r}. Rename the task {task.name!r}.")
                columns[name] = values
        return columns

    def score_names(self) -> list[str]:
        """Returns a column name for each score."""
        return [self.column_name(name, task) for task in self for name in score_names(task)]

    def rankings(self) -> list[str]:
        """Returns the name by which a request ranks on each score: `TASK`, or `TASK=CLASS`."""
        names = []
        for task in self:
            names += [f"{task.name}={class_name}" for class_name in task.classes] or [task.name]
        return names

    def column_name(self, name: str, task: Task) -> str:
        """Returns a column's name. With several tasks, the task's follows the first word: `score_genre_drama`."""
        first, *rest = name.split("_", 1)
        return name if len(self._tasks) == 1 else "_".join([first, task.name, *rest])

    def largest_gap(self, scores: np.ndarray, expected: np.ndarray) -> float:
        """Returns the largest difference between two sets of scores.

        It is relative to the task's unit, or to the expected score where that is larger. For probabilities, it is
        therefore the plain difference.
        """
        units = np.repeat([task.unit for task in self], self.widths)
        return float((np.abs(scores - expected) / np.maximum(np.abs(expected), units)).max())


def _task(name: str, config: RunConfig) -> Task:
    options = config.tasks[name]
    kind = TASKS.get(options.type or "binary", f"tasks.{name}.type")
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise UserError(f"tasks.{name}.type: {options.type!r} must be a subclass of jagline.trainer.Task.")
    if options.loss is not None and options.loss not in kind.losses:
        advice = suggestion(options.loss, kind.losses)
        raise UserError(f"tasks.{name}.loss: a {options.type} task has no loss {options.loss!r}. {advice}")
    return kind(name, options, config.train)
