"""The transform `cross`, which makes one ID of each combination of several."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from jagline.batches.encode.keys import canonical_keys
from jagline.batches.features.transforms.base import Operands, Transform
from jagline.batches.keys.hashing import GOLDEN, mix
from jagline.configs.data import FeatureConfig


def joint_keys(columns: Sequence[pa.Array]) -> np.ndarray:
    """Returns a 64-bit hash of each row's IDs, in which a missing ID counts as a value like any other.

    Stored runs depend on these hashes, so they must never change.
    """
    joint = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        keys, present = canonical_keys(column)
        if present is not None:
            keys = np.where(present, keys, GOLDEN)
        joint = mix(joint + GOLDEN + mix(keys))
    return joint


class Cross(Transform):
    keys = frozenset()
    arity = (2, None)
    value_kind = "id"
    feature = FeatureConfig(type="id")

    def apply(self, rows: Operands) -> pa.Array:
        return pa.array(joint_keys(rows.columns))
