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
    """A trained model in memory, which scores raw rows. Get one from `Predictor.load`. Threads may share it.

    Example:
        ```python
        from jagline.trainer import Predictor, train

        rows = [{"age": age % 60, "city": "AB"[age % 2], "bought": age % 60 > 40} for age in range(600)]
        train(data=rows, label="bought", out="runs/bought")

        predictor = Predictor.load("runs/bought")
        print(predictor.predict([{"age": 44, "city": "A"}]))
        print(predictor.explain([{"age": 44, "city": "A"}]).to_pylist())
        ```
    """

    @staticmethod
    def load(path: str | os.PathLike[str], allow_custom_head: bool = False, device: str = "cpu") -> "Predictor":
        """Loads a model.

        Args:
            path: An exported bundle, a folder that training publishes to, or a run.
            allow_custom_head: Whether a bundle may import the classes of yours that it names.
            device: Where the head computes: `cpu`, `cuda`, or `auto` for a GPU if there is one.

        Returns:
            The model, ready to score.

        Raises:
            UserError: If `path` holds no model, a damaged one, or one that recommends items.
        """
        stored = open_model(path, (), allow_custom_head)
        stored.workload.require(LabelledRows, path)
        return stored.load(Predictor, device_named(device))

    def predict(self, data: Any) -> np.ndarray:
        """Scores rows.

        Args:
            data: An Arrow table, a DataFrame or a list of dicts, with the input columns under their training names.

        Returns:
            An array of [rows]: a probability, or a regression's value. With several tasks or classes it is
            [rows, scores], and `score_names` names its columns.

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
        """The name of each column that `predict` returns: one for each task, or for each of a task's classes."""
        return self.tasks.score_names()
