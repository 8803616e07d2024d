"""The ranker of a pipeline. It is an ordinary model on labelled rows, whose bundle is stored inside the pipeline's."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from jagline.trainer.bundles.bundle import MANIFEST, Bundle
from jagline.trainer.bundles.model import Loading
from jagline.trainer.bundles.row_model import RowModel

FEATURES = "features"  # the ranker's only input column, which holds a vector


class Ranker:
    """Scores candidates from their features. `files` holds the bytes of its bundle's files, by name."""

    def __init__(self, files: Mapping[str, np.ndarray], device: torch.device) -> None:
        self._model = RowModel(_InnerBundle(files), Loading(device=device))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Returns logits of [users, candidates] for features of [users, candidates, width]."""
        return self._model.outputs({FEATURES: as_column(features)}).cpu().numpy().reshape(features.shape[:2])


def as_column(features: np.ndarray) -> pa.Array:
    """Returns the features as a list column, with a row for each candidate."""
    return pa.LargeListArray.from_arrays(np.arange(0, features.size + 1, features.shape[-1]), features.ravel())


class _InnerBundle(Bundle):
    """A bundle whose files are in memory. They were checked as part of the bundle that holds them."""

    def __init__(self, files: Mapping[str, np.ndarray]) -> None:
        self.path = Path("the ranker")
        self._contents = files
        self.manifest = json.loads(self.read(MANIFEST))
        self.kind = self.manifest["kind"]

    def read(self, name: str) -> bytes:
        return self._contents[name].tobytes()
