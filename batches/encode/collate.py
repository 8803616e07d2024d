"""Collates a block of encoded rows into the flat arrays that the tables and the embedder read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.encode.block import Block, Ragged
from jagline.batches.encode.distinct import DistinctRows, IdMatrix
from jagline.batches.encode.ids import MISSING
from jagline.batches.keys import compiled
from jagline.batches.keys.grouping import factorize
from jagline.configs.layout import Collection, Layout


@dataclass
class Jagged:
    """The parts of a KeyedJaggedTensor."""

    keys: list[str]
    values: np.ndarray
    lengths: np.ndarray  # [keys, stride]
    weights: np.ndarray | None = None


class _Bags(NamedTuple):
    """A multi-hot field without its missing IDs."""

    ids: np.ndarray
    lengths: np.ndarray
    weights: np.ndarray


class Collator:
    """Makes one `Jagged` for each collection of tables.

    A pooled collection gets every ID of the batch. Any other collection gets each distinct ID once, and the batch then
    also holds inverse indices, which say where each original ID is among the distinct ones. They count from 1 through
    all such collections in order, and 0 means that the ID is missing. There are three kinds:

    - `one_hot_inverse` has the shape [rows, fields].
    - `multi_hot_inverse` holds one field after another, and comes with its offsets and weights.
    - `sequence_N_inverse` has the shape [events, columns].
    """

    def __init__(self, layout: Layout, collections: list[Collection]) -> None:
        self._layout = layout
        self._pooled = [collection for collection in collections if collection.kind == "pooled"]
        self._deduplicated = [collection for collection in collections if collection.kind != "pooled"]
        tables = [table for collection in self._deduplicated for table in collection.tables]
        self._table_index = {table.name: index for index, table in enumerate(tables)}
        self._is_dynamic = np.array([table.dynamic for table in tables], bool)
        self._static_rows = DistinctRows([None if table.dynamic else table.rows for table in tables])
        self._deduplicated_one_hot = [
            index for index, field in enumerate(layout.one_hot) if field.table in self._table_index
        ]
        self._deduplicated_multi_hot = [
            index for index, field in enumerate(layout.multi_hot) if field.table in self._table_index
        ]
        self._one_hot_index = {field.name: index for index, field in enumerate(layout.one_hot)}
        self._multi_hot_index = {field.name: index for index, field in enumerate(layout.multi_hot)}

    def outputs(self) -> dict[str, type]:
        """Returns the type of each entry that `collate` gives besides the block's own columns."""
        names = ["one_hot_inverse"] if self._deduplicated or self._layout.sequences else []
        if self._deduplicated_multi_hot:
            names += ["multi_hot_inverse", "multi_hot_offsets", "multi_hot_weights"]
        for number in range(len(self._layout.sequences)):
            names += [f"sequence_{number}_{part}" for part in ("inverse", "lengths", "numbers", "time_buckets")]
        collections = [collection.name for collection in (*self._pooled, *self._deduplicated)]
        return {**dict.fromkeys(collections, Jagged), **dict.fromkeys(names, np.ndarray)}

    def collate(self, block: Block) -> dict[str, np.ndarray | Jagged]:
        result: dict[str, np.ndarray | Jagged] = {
            name: array for name, array in block.columns.items() if name != "one_hot"
        }
        for collection in self._pooled:
            result[collection.name] = self._pool(collection, block)
        if self._deduplicated or block.sequences:
            result |= self._deduplicate(block)
        for number, sequence in enumerate(block.sequences):
            result[f"sequence_{number}_lengths"] = sequence.lengths
            result[f"sequence_{number}_numbers"] = sequence.arrays["numbers"]
            result[f"sequence_{number}_time_buckets"] = sequence.arrays["time_buckets"]
        return result

    def _pool(self, collection: Collection, block: Block) -> Jagged:
        columns = [self._one_hot_index[field.name] for field in collection.fields if not field.is_multi_hot]
        ids, counts = _present_by_column(block.columns["one_hot"], columns)
        values = [ids]
        lengths = [counts]
        weights = [np.ones(len(values[0]) if collection.weighted else 0, np.float32)]
        for field in collection.fields[len(columns) :]:
            bags = _present_bags(block.multi_hot[self._multi_hot_index[field.name]])
            values.append(bags.ids)
            lengths.append(bags.lengths[None])
            weights.append(bags.weights)
        return Jagged(
            [field.name for field in collection.fields],
            np.concatenate(values, dtype=np.int64) if len(values) > 1 else values[0],
            np.concatenate(lengths, dtype=np.int32) if len(lengths) > 1 else lengths[0],
            np.concatenate(weights) if collection.weighted else None,
        )

    def _deduplicate(self, block: Block) -> dict[str, np.ndarray | Jagged]:
        """Returns the distinct IDs of each collection that is not pooled, and the inverse indices into them."""
        multi_hot = [_present_bags(block.multi_hot[index]) for index in self._deduplicated_multi_hot]
        matrices = self._id_matrices(block, multi_hot)
        values, counts, inverse = self._static_rows.find(matrices)
        if self._is_dynamic.any():
            values = self._add_dynamic(matrices, values, counts, inverse)

        result: dict[str, np.ndarray | Jagged] = {"one_hot_inverse": inverse[0]}
        if multi_hot:
            result["multi_hot_inverse"] = np.concatenate(inverse[1 : 1 + len(multi_hot)]).ravel()
            result["multi_hot_offsets"] = offsets_of(np.concatenate([bags.lengths for bags in multi_hot])).astype(
                np.int32
            )
            result["multi_hot_weights"] = np.concatenate([bags.weights for bags in multi_hot])
        for number, sequence_inverse in enumerate(inverse[1 + len(multi_hot) :]):
            result[f"sequence_{number}_inverse"] = sequence_inverse
        table_offsets = offsets_of(counts)
        first_table = 0
        for collection in self._deduplicated:
            end_table = first_table + len(collection.tables)
            names = [table.name for table in collection.tables]
            result[collection.name] = Jagged(
                names,
                values[table_offsets[first_table] : table_offsets[end_table]],
                counts[first_table:end_table, None].astype(np.int32),
            )
            first_table = end_table
        return result

    def _id_matrices(self, block: Block, multi_hot: list[_Bags]) -> list[IdMatrix]:
        """Returns the IDs to deduplicate: the one-hot fields, then each multi-hot field, and then each sequence."""
        layout = self._layout

        def id_matrix(ids: np.ndarray, tables: Sequence[str]) -> IdMatrix:
            return IdMatrix(ids, np.array([self._table_index[table] for table in tables], np.int64))

        one_hot_tables = [layout.one_hot[index].table for index in self._deduplicated_one_hot]
        matrices = [id_matrix(block.columns["one_hot"][:, self._deduplicated_one_hot], one_hot_tables)]
        for index, bags in zip(self._deduplicated_multi_hot, multi_hot, strict=True):
            matrices.append(id_matrix(bags.ids[:, None], [layout.multi_hot[index].table]))
        for sequence, spec in zip(block.sequences, layout.sequences, strict=True):
            matrices.append(id_matrix(sequence.arrays["ids"], spec.tables))
        return matrices

    def _add_dynamic(
        self,
        matrices: list[IdMatrix],
        values: np.ndarray,
        counts: np.ndarray,
        inverse: list[np.ndarray],
    ) -> np.ndarray:
        """Returns `values` followed by the dynamic tables' distinct keys, and fills in their `counts` and `inverse`.

        Their keys use all 64 bits, so they cannot share one numbering as static tables do, and each is done alone.
        """
        distinct_by_table = [values]
        for table in np.flatnonzero(self._is_dynamic):
            key_columns = []
            inverse_columns = []
            for matrix, matrix_inverse in zip(matrices, inverse, strict=True):
                for column in np.flatnonzero(matrix.tables == table):
                    key_columns.append(matrix.ids[:, column])
                    inverse_columns.append(matrix_inverse[:, column])
            distinct, codes = factorize(np.concatenate(key_columns))
            is_real = distinct != MISSING
            indices = np.where(is_real, np.cumsum(is_real) + counts.sum(), 0).take(codes)
            column_ends = np.cumsum([len(keys) for keys in key_columns])
            for inverse_column, column_indices in zip(inverse_columns, np.split(indices, column_ends), strict=False):
                inverse_column[:] = column_indices
            distinct_by_table.append(distinct[is_real])
            counts[table] = len(distinct_by_table[-1])
        return np.concatenate(distinct_by_table)


def _present_by_column(matrix: np.ndarray, columns: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the present IDs of these columns end to end, and their lengths, 0 or 1, as [columns, rows]."""
    if compiled.active():
        from jagline.batches.encode import kernels

        values = np.empty(len(columns) * len(matrix), np.int64)
        lengths = np.empty((len(columns), len(matrix)), np.int32)
        count = kernels.present_by_column(matrix, np.array(columns, np.int64), values, lengths.ravel())
        return values[:count], lengths
    ids = (matrix if len(columns) == matrix.shape[1] else matrix[:, columns]).T.astype(np.int64, order="C")
    present = ids != MISSING
    return ids.ravel() if present.all() else ids[present], present.astype(np.int32)


def _present_bags(field: Ragged) -> _Bags:
    ids = field.arrays["ids"]
    weights = field.arrays["weights"] if "weights" in field.arrays else np.ones(len(ids), np.float32)
    present = ids != MISSING
    if present.all():
        return _Bags(ids, field.lengths, weights)
    return _Bags(ids[present], np.diff(offsets_of(present)[field.offsets]), weights[present])
