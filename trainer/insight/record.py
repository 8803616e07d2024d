"""What a run's folder says about it, finished or not, and its model's scores on other rows."""

from dataclasses import astuple
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.planning.splits import Selection, split
from jagline.batches.sources.base import Source
from jagline.batches.sources.opening import scoped
from jagline.configs.common.errors import UserError
from jagline.trainer.evaluation.scored import Scored
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.inputs import IN_MEMORY, Data, streams
from jagline.trainer.storage.locations import LocationLike
from jagline.trainer.tasks.base import Task
from jagline.trainer.tasks.metrics.base import Outcomes
from jagline.trainer.tasks.registry import Tasks
from jagline.trainer.workloads.choice import workload_of
from jagline.trainer.workloads.stored import StoredRun

SPLITS = {"valid": "validation", "test": "test"}


def calibrated_pair(task: Task, rows: Outcomes) -> tuple[np.ndarray, np.ndarray]:
    """Two figures per row whose means should agree: label and score, or being right and the top class's score."""
    if task.score_kind == "classes":
        return (rows.scores.argmax(1) == rows.labels).astype(np.float64), rows.scores.max(1)
    return rows.labels, rows.score


class RunRecord:
    def __init__(self, path: LocationLike) -> None:
        self.folder = RunFolder(path)
        self.checkpoint = self.folder.latest(tensors=False)
        self.config = self.checkpoint.config
        self.progress = self.checkpoint.progress
        self.folder.check_head_is_outside(self.config)
        self.workload = workload_of(self.config)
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
        try:
            content = (self.folder.path / "scores" / f"{name}.parquet").read_bytes()
            table = pq.ParquetFile(pa.BufferReader(content)).read().sort_by("row")
            return self.workload.scored_class().from_table(table, self.tasks)
        except (OSError, KeyError, pa.ArrowException):
            return None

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
        source = self.open(scoped(locations, data, origin))
        recorded = [content for _, *content in self.checkpoint.job["inputs"][origin]]
        # Only a test set may be swapped, and then the run's config names the new one.
        if origin != "test" and recorded != [list(astuple(file)[1:]) for file in source.files]:
            raise UserError(f"{source.name} has changed since the run, so its held-out rows are no longer known.")
        return split(source, data)[1] if origin == "train" else Selection.everything(source)

    def open(self, data: Data) -> Source:
        return self.stored.open_rows(data, labelled=True)

    @cached_property
    def stored(self) -> StoredRun:
        return StoredRun(self.folder.path, ())

    def use_chosen_model(self) -> None:
        """From now on it scores with the model from before the final pass, which has not seen the validation rows."""
        self.stored = StoredRun(self.folder.path, (), final=False)

    def score(self, data: Data) -> Scored:
        """Every example of `data`, by the run's best model, in the order of their numbers."""
        with self.workload.file_scorer(self.stored, data) as (_, scorer):
            return scorer.scored(scorer.joined(scorer.batches({})))
