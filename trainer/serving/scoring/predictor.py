"""Scores raw rows with a stored model. Imports neither torchrec nor FBGEMM."""

import os
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.trainer.bundles.row_model import RowModel
from jagline.trainer.explanation.bundle_explainer import BundleExplainer
from jagline.trainer.runtime.single_process import device_named
from jagline.trainer.workloads.rows.workload import LabelledRows
from jagline.trainer.workloads.stored import open_model


class Predictor(RowModel):
    """A model that scores rows, in memory. Threads may share it.

    Example:
        >>> scores = Predictor.load("bundle").predict([{"age": 44, "city": "Oslo"}])
    """

    @staticmethod
    def load(path: str | os.PathLike[str], allow_custom_head: bool = False, device: str = "cpu") -> "Predictor":
        """Loads a model.

        Args:
            path: An exported bundle, a folder that training publishes to, or a run.
            allow_custom_head: Whether a bundle may import the classes of yours that it names.
            device: Where the head computes: `cpu`, `cuda`, or `auto` for a GPU if there is one.

        Raises:
            UserError: If `path` holds no model, a damaged one, or one that recommends items.
        """
        stored = open_model(path, (), allow_custom_head)
        stored.workload.require(LabelledRows, path)
        return stored.load(Predictor, device_named(device))

    def predict(self, data: Any) -> np.ndarray:
        """Scores for an Arrow table, a DataFrame or a list of dicts: [rows], or [rows, scores] with several.

        Raises:
            UserError: If a column is absent, or a value cannot be read. The message names the row and the column.
        """
        scores = self.score(self.read(data))
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def explain(self, data: Any) -> pa.Table:
        """Shares out each row's score among the input columns, as `jagline explain` does.

        Args:
            data: An Arrow table, a DataFrame or a list of dicts.

        Returns:
            A table with `score`, `base`, and `contribution_COLUMN` for each input column. `base` plus a row's
            contributions is the logit of its score, or a regression's value. With several tasks or classes, each
            `score_NAME` has its own `base_NAME` and `contribution_NAME_COLUMN`.

        Raises:
            UserError: If a column is absent, or a value cannot be read. The message names the row and the column.
        """
        return self._explainer.table_of(self, self.read(data))

    @cached_property
    def _explainer(self) -> BundleExplainer:
        return BundleExplainer(self)

    @property
    def score_names(self) -> list[str]:
        """What the columns of the scores are: each task's in turn, and one per class of a multi-class task."""
        return self.tasks.score_names()
