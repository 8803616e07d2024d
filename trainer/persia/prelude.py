"""The few names that scripts take from PERSIA's native core."""

from typing import Any

import numpy as np

from jagline.trainer.persia.embedding.data import NdarrayDataBase
from jagline.trainer.persia.training_batch import PersiaTrainingBatch

__all__ = ["PersiaTrainingBatch", "check_pyarray_dtype_valid"]


def check_pyarray_dtype_valid(data: np.ndarray, dtype: Any) -> bool:
    """Returns True if a batch can carry `data` as this type, and raises `UserError` otherwise."""
    NdarrayDataBase(data.astype(dtype, copy=False))
    return True
