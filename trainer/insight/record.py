"""What a run's folder says about it, finished or not."""

from dataclasses import astuple
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.planning.splits import Selection, split
from jagline.batches.sources.opening import scoped
from jagline.configs.common.errors import UserError
from jagline.trainer.evaluation.kept_inputs import kept_rows
from jagline.trainer.evaluation.scored import Scored
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.inputs import IN_MEMORY, Data, streams
from jagline.trainer.storage.locations import LocationLike, shown
from jagline.trainer.tasks.registry import Tasks
from jagline.trainer.workloads.choice import workload_of
from jagline.trainer.workloads.stored import StoredRun, is_bundle

SPLITS = {"valid": "validation", "test": "test"}


class RunRecord:
    """A run's config, progress, metrics and stored scores, and the way back to its held-out rows."""

    def __init__(self, path: LocationLike) -> None:
        if is_bundle(path):
            raise UserError(
                f"{shown(path)} is a bundle, which has no record of its training. Name the run that `train` wrote."
            )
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

    @cached_property
    def stored(self) -> StoredRun:
        """The model that `predict` uses."""
        return StoredRun(self.folder.path)

    def results(self) -> dict[str, dict[str, dict[str, Any]]]:
        """Returns the metrics by split and task. An unfinished run has those of its best validation so far."""
        by_split = self.metrics or ({"valid": self.progress.best["metrics"]} if self.progress.best else {})
        return {name: self.by_task(by_split[name]) for name in SPLITS if name in by_split}

    def by_task(self, metrics: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """Returns one split's metrics under each task's name, also if there is only one task."""
        return metrics.get("tasks") or {self.tasks.names[0]: metrics}

    def stored_scores(self, name: str) -> Scored | None:
        """Returns the scores of the split `name`, or None if the run has none that can be read."""
        table = self._scores_table(name)
        if table is None:
            return None
        try:
            return self.workload.scored_class().from_table(table.sort_by("row"), self.tasks)
        except (KeyError, pa.ArrowException):
            return None

    def held_out(self, name: str) -> Selection | None:
        """Returns the rows of the split `name`, or None if the run has no such split.

        Raises:
            UserError: If the rows cannot be read as they were in training.
        """
        data = self.config.data
        origin = "train" if name == "valid" and not data.valid else name
        locations = getattr(data, origin)
        if origin == "train" and streams(self.config):
            raise UserError("The run's data was a stream.")
        if not locations or (origin == "train" and not data.valid_ratio):
            return None
        if IN_MEMORY in locations:
            return self._kept_rows(name)
        source = self.stored.open_rows(scoped(locations, data, origin), labelled=True)
        recorded = [content for _, *content in self.checkpoint.job["inputs"][origin]]
        # Only a test set may be swapped, and then the run's config names the new one.
        if origin != "test" and recorded != [list(astuple(file)[1:]) for file in source.files]:
            raise UserError(f"{source.name} has changed since the run, so its held-out rows are no longer known.")
        return split(source, data)[1] if origin == "train" else Selection.everything(source)

    def score(self, data: Data) -> Scored:
        """Returns the scores of every example in `data`, in the order of their numbers."""
        with self.workload.file_scorer(self.stored, data) as (_, scorer):
            return scorer.scored(scorer.joined(scorer.batches({})))

    def _kept_rows(self, name: str) -> Selection:
        table = self._scores_table(name)
        rows = None if table is None else kept_rows(table)
        if rows is None:
            raise UserError("The run's data was in memory, and the run has kept none of it.")
        return Selection.everything(self.stored.open_rows(rows, labelled=True))

    def _scores_table(self, name: str) -> pa.Table | None:
        if self.metrics is None:
            return None
        try:
            content = (self.folder.path / "scores" / f"{name}.parquet").read_bytes()
            return pq.ParquetFile(pa.BufferReader(content)).read()
        except (OSError, pa.ArrowException):
            return None
