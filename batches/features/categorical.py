"""The feature type `id`: one ID or a list of IDs, embedded through a table."""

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
        columns = super().inputs()
        if self.config.weights:
            columns.append(InputColumn(self.config.weights, "number", listed=True))
        return columns

    def fields(self, embedding: EmbeddingConfig) -> list[FieldSpec]:
        multi_hot = self._is_multi_hot(hash_stacks(embedding.table(self.table)))
        weighted = multi_hot and self._weighted
        return [FieldSpec(self.column, self.column, self.table, is_multi_hot=multi_hot, weighted=weighted)]

    def fit(self, kind: pa.DataType, profile: "ColumnProfile") -> Fit:
        is_pooled_list = arrays.is_list(kind) and not self.in_sequence
        holds_text = arrays.is_text(profile.value_type)
        config = FeatureConfig(text=holds_text or None, pooling="mean" if is_pooled_list else None).overlay(self.config)
        return Fit(config.replace(multi=True) if is_pooled_list else config)

    def encode(self, rows: Rows) -> Encoded:
        stacks = rows.id_encoders[self.column].stacks
        if self._is_multi_hot(stacks):
            return Encoded([self._encode_multi_hot(rows, stacks)])
        return Encoded([rows.table_rows(self.column, rows[self.column])])

    def encode_events(self, entries: pa.Array, lengths: np.ndarray, rows: Rows) -> np.ndarray:
        return rows.table_rows(self.column, entries, lengths)

    def describe(self, embedding: EmbeddingConfig) -> str:
        weighted = "weighted " if self.config.weights else ""
        what = "ID list" if self.config.multi else "ID"
        return f"{weighted}{what} by {embedding.table(self.table).encoding}"

    @property
    def _weighted(self) -> bool:
        """Whether each ID has a weight. Tables only sum, so a mean is also computed through weights."""
        return self.config.weights is not None or self.config.pooling not in (None, "sum")

    def _is_multi_hot(self, stacks: int) -> bool:
        return bool(self.config.multi) or stacks > 1

    def _encode_multi_hot(self, rows: Rows, stacks: int) -> Ragged:
        """Returns each row's table rows, and their weights if it needs any. An ID has a row in each hash stack."""
        config = self.config
        array = rows[self.column]
        cutter = arrays.ListCutter(config.length)
        if config.multi and arrays.is_list(array.type):
            entries, kept, lengths = cutter.cut(array)
        else:  # A single ID counts as a list of one.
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
                weight_entries, weights_kept, weight_lengths = cutter.cut(rows[config.weights])
                check_parallel(weight_lengths, lengths, self.column)
            with reading(config.weights, weights_kept):
                positions = arrays.ranges(offsets[:-1], weights_kept)
                weights[positions] = np.nan_to_num(arrays.floats(weight_entries), nan=0.0)
        if config.pooling != "sum":
            is_present = ids[::stacks] != MISSING
            ids_per_row = np.maximum(np.diff(arrays.offsets_of(is_present)[offsets]), 1)
            divisors = ids_per_row if config.pooling == "mean" else np.sqrt(ids_per_row * stacks)
            weights /= np.repeat(divisors, kept)
        return Ragged(offsets * stacks, {"ids": ids, "weights": np.repeat(weights.astype(np.float32), stacks)})
