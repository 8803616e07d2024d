"""`type: id`: one ID or a list of IDs, embedded through a table."""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays
from jagline.batches.encode.block import Ragged
from jagline.batches.encode.ids import MISSING
from jagline.batches.features.base import Feature, Fit
from jagline.batches.features.columns import InputColumn
from jagline.batches.features.rows import Encoded, Rows, check_parallel, reading
from jagline.configs.data import FeatureConfig
from jagline.configs.embedding import EmbeddingConfig
from jagline.configs.layout import FieldSpec, hash_stacks

if TYPE_CHECKING:
    from jagline.batches.schema.profile import ColumnProfile


class Categorical(Feature):
    sequence_keys = frozenset({"table", "padding_below", "limit", "text"})
    keys = sequence_keys | {"multi", "pooling", "weights", "length"}
    value_kind = "id"
    takes_lists = True
    takes_dictionaries = True
    ordered = False

    @property
    def table(self) -> str:
        return self.config.table or self.column

    def inputs(self) -> list[InputColumn]:
        weights = self.config.weights
        return super().inputs() + ([InputColumn(weights, "number", True)] if weights else [])

    def fields(self, embedding: EmbeddingConfig) -> list[FieldSpec]:
        multi_hot = self._is_multi_hot(hash_stacks(embedding.table(self.table)))
        return [FieldSpec(self.column, self.column, self.table, None, multi_hot, multi_hot and self._weighted)]

    def fit(self, kind: pa.DataType, profile: "ColumnProfile") -> Fit:
        multi = arrays.is_list(kind) and not self.in_sequence
        text = arrays.is_text(profile.value_type)
        config = FeatureConfig(text=text or None, pooling="mean" if multi else None).overlay(self.config)
        return Fit(config.replace(multi=True) if multi else config)

    def encode(self, rows: Rows) -> Encoded:
        if self._is_multi_hot(stacks := rows.id_encoders[self.column].stacks):
            return Encoded([self._multi_hot(rows, stacks)])
        return Encoded([rows.table_rows(self.column, rows[self.column])])

    def encode_events(self, entries: pa.Array, lengths: np.ndarray, rows: Rows) -> np.ndarray:
        return rows.table_rows(self.column, entries, lengths)

    def describe(self, embedding: EmbeddingConfig) -> str:
        weighted = "weighted " * bool(self.config.weights)
        listed = " list" * bool(self.config.multi)
        return f"{weighted}ID{listed} by {embedding.table(self.table).encoding}"

    @property
    def _weighted(self) -> bool:
        return self.config.weights is not None or self.config.pooling not in (None, "sum")

    def _is_multi_hot(self, stacks: int) -> bool:
        return bool(self.config.multi) or stacks > 1

    def _multi_hot(self, rows: Rows, stacks: int) -> Ragged:
        config = self.config
        array = rows[self.column]
        cutter = arrays.ListCutter(config.length)
        if config.multi and arrays.is_list(array.type):
            entries, kept, lengths = cutter.cut(array)
        else:  # a lone ID is a list of one
            entries = array
            kept = np.ones(len(array), np.int64)
            lengths = kept * array.is_valid().to_numpy(zero_copy_only=False)
        with reading(self.column, kept):
            ids = rows.table_rows(self.column, entries, kept).astype(rows.id_type, copy=False)
        offsets = arrays.offsets_of(kept)
        if not self._weighted:
            return Ragged(offsets * stacks, {"ids": ids})
        weights = np.ones(len(entries))
        if config.weights is not None:
            with reading(config.weights):
                given, given_kept, given_lengths = cutter.cut(rows[config.weights])
                check_parallel(given_lengths, lengths, self.column)
            with reading(config.weights, given_kept):
                weights[arrays.ranges(offsets[:-1], given_kept)] = np.nan_to_num(arrays.floats(given), nan=0.0)
        if config.pooling != "sum":
            present = np.maximum(np.diff(arrays.offsets_of(ids[::stacks] != MISSING)[offsets]), 1)
            weights /= np.repeat(present if config.pooling == "mean" else np.sqrt(present * stacks), kept)
        return Ragged(offsets * stacks, {"ids": ids, "weights": np.repeat(weights.astype(np.float32), stacks)})
