"""The transform `contains`, which tells whether a list, such as a history, holds the row's candidate."""

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.features.columns import InputColumn
from jagline.batches.features.rows import reading
from jagline.batches.features.transforms.base import Operands, Transform
from jagline.configs.data import FeatureConfig


class Contains(Transform):
    """Gives 1 where the list in the first column holds the ID in the second, and 0 elsewhere."""

    keys = frozenset()
    arity = (2, 2)
    feature = FeatureConfig(type="number", scale="none", buckets=2, flag_missing=False)

    def inputs(self) -> list[InputColumn]:
        return [InputColumn(self.config.of[0], "id", listed=True), InputColumn(self.config.of[1], "id")]

    def apply(self, rows: Operands) -> pa.Array:
        with reading(self.config.of[0]):
            entries, lengths, _ = arrays.ListCutter(None).cut(rows.columns[0])
        entry_keys, entry_present = canonical_keys(entries)
        candidate_keys, candidate_present = canonical_keys(rows.columns[1])
        entry_rows = np.repeat(np.arange(len(lengths)), lengths)
        is_match = entry_keys == candidate_keys[entry_rows]
        if entry_present is not None:
            is_match &= entry_present
        contained = np.zeros(len(lengths), np.float32)
        contained[entry_rows[is_match]] = 1
        if candidate_present is not None:
            contained[~candidate_present] = 0
        return pa.array(contained)
