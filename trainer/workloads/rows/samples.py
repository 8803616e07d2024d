"""Makes up rows on which to check an export, for a run whose own rows are not at hand."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.features.encoder import Encoder
from jagline.batches.features.registry import features_of
from jagline.batches.side.table import SideTable
from jagline.trainer.bundles.columns import InputColumn, spelling

_LONGEST_LIST = 12
_SOME_TIME = 1_700_000_000


def made_up_rows(
    encoder: Encoder,
    columns: Sequence[InputColumn],
    side_tables: Sequence[SideTable],
    dynamic_ids: Mapping[str, np.ndarray],
    rows: int,
) -> pa.Table:
    """Returns rows with IDs that the tables and side tables know, numbers like those of training, and some nulls."""
    rng = np.random.default_rng(0)
    config = encoder.config
    statistics = encoder.statistics
    list_lengths = rng.integers(0, _LONGEST_LIST, rows)  # shared, since lists may be parallel

    def values(column: InputColumn, count: int) -> pa.Array:
        feature = config.features.get(column.name)
        table = encoder.layout.id_columns.get(column.name)
        for side in side_tables:
            if spelling(side.on, [column.name]) and len(side):
                return side.to_arrow([]).column(0).combine_chunks().take(rng.integers(0, len(side), count))
        absent = rng.random(count) < 0.05
        if column.kind == "time":
            return pa.array(_SOME_TIME - rng.integers(0, 10**7, count) - 10**7 * column.listed, mask=absent)
        if column.kind == "id" and column.text and table is None:
            return pa.array(rng.integers(0, 1000, count), mask=absent).cast(pa.string())
        if column.kind == "id":
            known = statistics.vocabularies[table].keys if table in statistics.vocabularies else None
            known = dynamic_ids.get(table or "", known)
            if known is not None and len(known):
                return pa.array(rng.choice(known.view(np.int64), count), mask=absent)
            size = encoder.layout.tables[table].rows if table else 1
            return pa.array(rng.integers(0, max(min(size, (feature and feature.limit) or size), 1), count), mask=absent)
        drawn = rng.normal(size=count)
        if feature and (moments := statistics.arrays.get("moments", {}).get(column.name)) is not None:
            drawn = drawn * np.mean(moments[1]) + np.mean(moments[0])
            drawn = np.copysign(np.expm1(np.minimum(np.abs(drawn), 80)), drawn) if feature.scale == "log" else drawn
        return pa.array(drawn, mask=absent)

    arrays = {}
    features = features_of(config)
    for column in columns:
        fixed = features[column.name].fixed_length if column.name in features else None
        lengths = np.full(rows, fixed) if fixed else list_lengths
        arrays[column.name] = (
            pa.ListArray.from_arrays(offsets_of(lengths).astype(np.int32), values(column, int(lengths.sum())))
            if column.listed
            else values(column, rows)
        )
    return pa.table(arrays)
