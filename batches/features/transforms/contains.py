"""`type: contains`: whether a list, such as a history, holds the row's candidate."""

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.features.columns import InputColumn
from jagline.batches.features.rows import reading
from jagline.batches.features.transforms.base import Operands, Transform
from jagline.configs.data import FeatureConfig


class Contains(Transform):
    """`of` is the list, and then the candidate."""

    keys = frozenset()
    arity = (2, 2)
    feature = FeatureConfig(type="number", scale="none", buckets=2, flag_missing=False)

    def inputs(self) -> list[InputColumn]:
        return [InputColumn(self.config.of[0], "id", listed=True), InputColumn(self.config.of[1], "id")]

    def apply(self, rows: Operands) -> pa.Array:
        with reading(self.config.of[0]):
            entries, lengths, _ = arrays.ListCutter(None).cut(rows.columns[0])
        (keys, present) = canonical_keys(entries)
        (wanted, known) = canonical_keys(rows.columns[1])
        owners = np.repeat(np.arange(len(lengths)), lengths)
        equal = keys == wanted[owners]
        found = np.zeros(len(lengths), np.float32)
        found[owners[equal if present is None else equal & present]] = 1
        return pa.array(found if known is None else found * known)
