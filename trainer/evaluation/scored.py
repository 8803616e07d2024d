"""A model's scores for held-out examples, beside their labels: what metrics, the gate and `compare` all read."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa

from jagline.trainer.evaluation import kept_inputs
from jagline.trainer.evaluation.kept_inputs import KeptInputs
from jagline.trainer.tasks.metrics.base import Outcomes
from jagline.trainer.tasks.registry import Tasks

_SMALLEST_CHANCE = 1e-16
_STORED_PLACES = 10  # of a list, which is as far as `compare` looks


@dataclass
class Scored:
    """The labels and scores of some examples, for all tasks."""

    rows: np.ndarray  # each row's number in its source
    labels: np.ndarray  # [rows, tasks], encoded: NaN where a task leaves the row out
    scores: np.ndarray  # [rows, scores]
    tasks: Tasks
    # A run does not store these three.
    outputs: np.ndarray | None = None
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    inputs: KeptInputs | None = field(default=None, kw_only=True)  # what a run stores of rows that were in memory

    def known(self, index: int) -> np.ndarray:
        """Returns which rows have a label for the task."""
        return ~np.isnan(self.labels[:, index])

    def task(self, index: int, chosen: np.ndarray | slice = slice(None)) -> Outcomes:
        """Returns the task's labelled rows among those `chosen`, each with a weight of 1."""
        span = self.tasks.spans[index]
        labels = self.labels[chosen, index].astype(np.float64)
        scores = self.scores[chosen, span]
        outputs = self._logits(index, scores) if self.outputs is None else self.outputs[chosen, span].astype(np.float64)
        groups = None if self.groups is None else self.groups[chosen]
        rows = Outcomes(labels, outputs, scores, np.ones(len(labels)), groups)
        known = ~np.isnan(labels)
        return rows if known.all() else rows.take(known)

    def to_table(self) -> pa.Table:
        """Returns the table that a run stores as `scores/SPLIT.parquet`."""
        labels = dict(zip(_label_names(self.tasks), self.labels.astype(np.float64).T, strict=True))
        scores = dict(zip(self.tasks.score_names(), self.scores.T, strict=True))
        table = pa.table({"row": self.rows, **labels, **scores})
        return table if self.inputs is None else table.append_column(kept_inputs.COLUMN, self.inputs.sample(self.rows))

    @classmethod
    def from_table(cls, table: pa.Table, tasks: Tasks) -> Self:
        labels = np.stack([table[name].to_numpy() for name in _label_names(tasks)], 1)
        scores = np.stack([table[name].to_numpy() for name in tasks.score_names()], 1)
        return cls(table["row"].to_numpy(), labels.astype(np.float64), scores, tasks)

    def _logits(self, index: int, scores: np.ndarray) -> np.ndarray:
        """Returns outputs that would give these scores, for a run that has stored only the scores."""
        kind = self.tasks[index].score_kind
        if kind == "amount":
            return scores
        logs = np.log(np.maximum(scores, _SMALLEST_CHANCE))
        return logs - np.log(np.maximum(1 - scores, _SMALLEST_CHANCE)) if kind == "probability" else logs


@dataclass
class ScoredLists(Scored):
    """Users' lists. A user's label counts the held-out items, `outputs` is the list, and `scores` marks the hits."""

    catalogue_size: int = 0

    def task(self, index: int, chosen: np.ndarray | slice = slice(None)) -> Outcomes:
        labels = self.labels[chosen, index].astype(np.float64)
        hits = self.scores[chosen]
        items = hits if self.outputs is None else self.outputs[chosen]
        return Outcomes(labels, items, hits, np.ones(len(labels)), shared={"catalogue": self.catalogue_size})

    def to_table(self) -> pa.Table:
        hits = self.scores[:, :_STORED_PLACES] > 0
        lists = pa.FixedSizeListArray.from_arrays(pa.array(hits.ravel()), hits.shape[1])
        return pa.table({"row": self.rows, "held_out": self.labels[:, 0].astype(np.int64), "hits": lists})

    @classmethod
    def from_table(cls, table: pa.Table, tasks: Tasks) -> Self:
        lists = table["hits"].combine_chunks()
        hits = lists.flatten().to_numpy(zero_copy_only=False).reshape(len(table), lists.type.list_size)
        labels = table["held_out"].to_numpy().astype(np.float64)[:, None]
        return cls(table["row"].to_numpy(), labels, hits.astype(np.float64), tasks)


def _label_names(tasks: Tasks) -> list[str]:
    return [tasks.column_name("label", task) for task in tasks]
