"""The feature type `number`: a scaled dense input, with embedded quantile buckets and optionally its values as IDs."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays, numeric
from jagline.batches.encode.block import Ragged
from jagline.batches.features.base import Feature, Fit
from jagline.batches.features.categorical import Categorical
from jagline.batches.features.rows import Encoded, Rows
from jagline.batches.features.scaling import SCALE_WORDS, bucket_edges, choose_scale, fitted_moments, knots
from jagline.configs.data import FeatureConfig
from jagline.configs.embedding import EmbeddingConfig
from jagline.configs.layout import FieldSpec

if TYPE_CHECKING:
    from jagline.batches.schema.profile import ColumnProfile

_ROWS_PER_BUCKET = 500
_FEWEST_BUCKETS = 4
_MOST_BUCKETS = 64


class Numeric(Feature):
    keys = frozenset({"scale", "buckets", "pieces", "as_id", "flag_missing", "table"})
    sequence_keys = frozenset({"scale", "table"})

    @property
    def table(self) -> str | None:
        return self._as_id.table if self.config.as_id else None

    @property
    def dense_width(self) -> int:
        missing_flags = 1 if self.config.flag_missing else 0
        return 1 + (self.config.pieces or 0) + missing_flags

    def fields(self, embedding: EmbeddingConfig) -> list[FieldSpec]:
        fields = self._as_id.fields(embedding) if self.config.as_id else []
        if self.config.buckets:
            fields.append(FieldSpec.with_own_table(self.column, "bucket", self.config.buckets))
        return fields

    def sized(self, rows: int) -> FeatureConfig:
        if self.in_sequence or self.config.buckets is not None:
            return self.config
        power_of_two = 1 << max((rows // _ROWS_PER_BUCKET).bit_length() - 1, 0)
        return self.config.replace(buckets=min(max(power_of_two, _FEWEST_BUCKETS), _MOST_BUCKETS))

    def fit(self, kind: pa.DataType, profile: "ColumnProfile") -> Fit:
        values = profile.sampled_values()
        config = self.sized(profile.rows).replace(scale=self.config.scale or choose_scale(values))
        fitted = fitted_moments(values[:, None], config.scale)
        if self.in_sequence:
            return Fit(config, fitted)
        if config.buckets:
            fitted["edges"] = bucket_edges(values, config.buckets)
        if config.pieces:
            fitted["knots"] = knots(values, config.pieces)
        flag_missing = profile.missing > 0 if config.flag_missing is None else config.flag_missing
        return Fit(config.replace(flag_missing=flag_missing, as_id=bool(config.as_id)), fitted)

    def encode(self, rows: Rows) -> Encoded:
        fields: list[np.ndarray | Ragged] = list(self._as_id.encode(rows).fields) if self.config.as_id else []
        values = arrays.floats(rows[self.column])
        if self.config.buckets:
            fields.append(numeric.bucketed(values, rows.statistics.arrays["edges"][self.column]))
        dense = [self._scaled(values, rows)]
        if self.config.pieces:
            dense.append(numeric.piecewise_linear(values, rows.statistics.arrays["knots"][self.column]))
        if self.config.flag_missing:
            dense.append(np.isnan(values))
        return Encoded(fields, dense)

    def encode_events(self, entries: pa.Array, lengths: np.ndarray, rows: Rows) -> np.ndarray:
        return self._scaled(arrays.floats(entries), rows)

    def describe(self, embedding: EmbeddingConfig) -> str:
        config = self.config
        parts = ["number", SCALE_WORDS[str(config.scale)]]
        if config.buckets:
            parts.append(f"in {config.buckets} buckets")
        if config.as_id:
            parts.append("also as an ID")
        if config.pieces:
            parts.append(f"in {config.pieces} linear pieces")
        return ", ".join(parts)

    @cached_property
    def _as_id(self) -> Categorical:
        return Categorical(self.column, self.config)

    def _scaled(self, values: np.ndarray, rows: Rows) -> np.ndarray:
        return numeric.scaled(values, self.config.scale, rows.fitted(self.column, "moments"))
