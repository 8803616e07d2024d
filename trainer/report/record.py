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
from jagline.trainer.evaluation.stored_run import StoredRun
from jagline.trainer.evaluation.writers import score_columns
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.inputs import IN_MEMORY, Data, streams
from jagline.trainer.tasks.metrics import probabilities

SPLITS = {"valid": "validation", "test": "test"}


@dataclass
class Scored:
    rows: np.ndarray  # each row's number in its source
    labels: np.ndarray  # [rows, tasks]: 1, 0, or NaN where a task leaves the row out
    scores: np.ndarray  # [rows, tasks]

    def task(self, place: int) -> tuple[np.ndarray, np.ndarray]:
        """Which of the task's labelled rows are positive, and their scores."""
        known = ~np.isnan(self.labels[:, place])
        return self.labels[known, place] > 0, self.scores[known, place]


def logloss(positive: np.ndarray, scores: np.ndarray) -> float | None:
    return float(-np.log(np.maximum(np.where(positive, scores, 1 - scores), 1e-16)).mean()) if len(scores) else None


class RunRecord:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = RunFolder(path)
        self.checkpoint = self.folder.latest(tensors=False)
        self.config, self.progress = self.checkpoint.config, self.checkpoint.progress
        self.tasks = list(self.config.tasks)
        metrics = self.folder.metrics()
        # A run that was taken further, and then stopped, still holds the results of its earlier end.
        self.metrics = metrics if metrics and metrics["train"]["steps"] == self.progress.step else None

    def results(self) -> dict[str, dict[str, dict[str, Any]]]:
        """The metrics by split and task. An unfinished run has those of its best validation so far."""
        found = self.metrics or ({"valid": self.progress.best["metrics"]} if self.progress.best else {})
        return {name: self.by_task(found[name]) for name in SPLITS if name in found}

    def by_task(self, metrics: dict[str, Any]) -> dict[str, dict[str, Any]]:
        return metrics.get("tasks") or {self.tasks[0]: metrics}

    def stored_scores(self, name: str) -> Scored | None:
        if self.metrics is None:
            return None
        scores = score_columns(self.tasks)
        labels = [column.replace("score", "label", 1) for column in scores]
        try:
            table = pq.ParquetFile(self.folder.path / "scores" / f"{name}.parquet").read().sort_by("row")
            matrices = [np.stack([table[column].to_numpy() for column in names], 1) for names in (labels, scores)]
        except (OSError, KeyError, pa.ArrowException):
            return None
        return Scored(table["row"].to_numpy(), *matrices)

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
        from jagline.trainer.evaluation.evaluator import score_rows, scoring_reader

        reader = scoring_reader(Selection.everything(source), engine.encoder, engine.world, True)
        labels, scores = np.empty((2, source.rows, len(self.tasks)))
        start = 0
        for batch, logits in score_rows(engine, reader, {}):
            labels[start : start + len(logits)] = batch.labels[: len(logits)].cpu().numpy()
            scores[start : start + len(logits)] = probabilities(logits.float().cpu().numpy())
            start += len(logits)
        return Scored(np.arange(start), labels[:start], scores[:start])
