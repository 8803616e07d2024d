"""What a run's folder says about it, finished or not, and its model's scores on other rows."""

import os
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.planning.splits import Selection, split
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.inputs import IN_MEMORY, Data, streams
from jagline.trainer.tasks.base import Task
from jagline.trainer.tasks.metrics.base import Outcomes
from jagline.trainer.tasks.registry import Tasks
from jagline.trainer.workloads.stored import StoredRun

SPLITS = {"valid": "validation", "test": "test"}


@dataclass
class Scored:
    rows: np.ndarray  # each row's number in its source
    labels: np.ndarray  # [rows, tasks], encoded: NaN where a task leaves the row out
    scores: np.ndarray  # [rows, scores]
    tasks: Tasks

    def task(self, index: int, chosen: np.ndarray | slice = slice(None)) -> Outcomes:
        """The task's labelled rows among those `chosen`. Only scores are stored, so logits are taken back from them."""
        labels, scores = self.labels[chosen, index], self.scores[chosen, self.tasks.spans[index]]
        outputs, kind = scores, self.tasks[index].score_kind
        if kind != "amount":
            outputs = np.log(np.maximum(scores, 1e-16)) - (kind == "probability") * np.log(
                np.maximum(1 - scores, 1e-16)
            )
        return Outcomes(labels, outputs, scores, np.ones(len(labels))).take(~np.isnan(labels))


def calibrated_pair(task: Task, rows: Outcomes) -> tuple[np.ndarray, np.ndarray]:
    """Two figures per row whose means should agree: label and score, or being right and the top class's score."""
    if task.score_kind == "classes":
        return (rows.scores.argmax(1) == rows.labels).astype(np.float64), rows.scores.max(1)
    return rows.labels, rows.score


class RunRecord:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = RunFolder(path)
        self.checkpoint = self.folder.latest(tensors=False)
        self.config, self.progress = self.checkpoint.config, self.checkpoint.progress
        self.folder.check_head_is_outside(self.config)
        self.tasks = Tasks(self.config)
        metrics = self.folder.metrics()
        # A run that was taken further, and then stopped, still holds the results of its earlier end.
        self.metrics = metrics if metrics and metrics["train"]["steps"] == self.progress.step else None

    def results(self) -> dict[str, dict[str, dict[str, Any]]]:
        """The metrics by split and task. An unfinished run has those of its best validation so far."""
        found = self.metrics or ({"valid": self.progress.best["metrics"]} if self.progress.best else {})
        return {name: self.by_task(found[name]) for name in SPLITS if name in found}

    def by_task(self, metrics: dict[str, Any]) -> dict[str, dict[str, Any]]:
        return metrics.get("tasks") or {self.tasks.names[0]: metrics}

    def stored_scores(self, name: str) -> Scored | None:
        if self.metrics is None:
            return None
        scores, labels = self.tasks.score_names(), [self.tasks.column_name("label", task) for task in self.tasks]
        try:
            table = pq.ParquetFile(self.folder.path / "scores" / f"{name}.parquet").read().sort_by("row")
            matrices = [np.stack([table[column].to_numpy() for column in names], 1) for names in (labels, scores)]
        except (OSError, KeyError, pa.ArrowException):
            return None
        return Scored(table["row"].to_numpy(), matrices[0].astype(np.float64), matrices[1], self.tasks)

    def held_out(self, name: str) -> Selection | None:
        """The rows of a split, if the run has it. Raises `UserError` if they cannot be read as they were."""
        data = self.config.data
        origin = "train" if name == "valid" and not data.valid else name
        locations = getattr(data, origin)
        if IN_MEMORY in locations:
            raise UserError("The run's data was in memory.")
        if origin == "train" and streams(self.config):
            raise UserError("The run's data was a stream.")
        if not locations or (origin == "train" and not data.valid_ratio):
            return None
        source = self.open(locations)
        recorded = [content for _, *content in self.checkpoint.job["inputs"][origin]]
        # Only a test set may be swapped, and then the run's config names the new one.
        if origin != "test" and recorded != [list(astuple(file)[1:]) for file in source.files]:
            raise UserError(f"{source.name} has changed since the run, so its held-out rows are no longer known.")
        return split(source, data)[1] if origin == "train" else Selection.everything(source)

    def open(self, data: Data) -> Source:
        return self.stored.open(data, labelled=True)

    @cached_property
    def stored(self) -> StoredRun:
        return StoredRun(self.folder.path, ())

    @cached_property
    def _engine(self) -> Any:
        return self.stored.load().engine

    def score(self, source: Source) -> Scored:
        """Every row of `source`, by the run's best model."""
        engine = self._engine
        from jagline.trainer.evaluation.scoring import score_rows, scoring_reader

        reader = scoring_reader(Selection.everything(source), engine.encoder, engine.world, True)
        labels, scores = np.empty((source.rows, len(self.tasks))), np.empty((source.rows, self.tasks.width))
        start = 0
        for batch, logits in score_rows(engine, reader, {}):
            labels[start : start + len(logits)] = batch.labels[: len(logits)].cpu().numpy()
            scores[start : start + len(logits)] = self.tasks.scores(logits)
            start += len(logits)
        return Scored(np.arange(start), labels[:start], scores[:start], self.tasks)
