"""The label of a retrieval task. Its target is a history's next item, so there is no label column to encode."""

import numpy as np
import pyarrow as pa

from jagline.batches.features.labels.base import Label, LabelError
from jagline.batches.features.labels.profile import LabelProfile
from jagline.configs.tasks import TaskConfig


class NextItemLabel(Label):
    def fit(self, profile: LabelProfile) -> tuple[TaskConfig, str]:
        raise LabelError("is no label for retrieval. Pass the log with --events, --user, --item and --time.")

    def encode(self, array: pa.Array) -> np.ndarray:
        raise NotImplementedError("EventEncoder gives the targets.")
