"""A block of encoded rows as the flat arrays that the tables and the embedder read."""

from dataclasses import dataclass

import numpy as np

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.encode.block import Block, Ragged
from jagline.batches.encode.distinct import DistinctRows, Matrix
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


class Collator:
    """Makes one `Jagged` per collection and, for all but the pooled ones, inverse indices into the distinct IDs.

    Those count from 1 through the collections in order; 0 means missing. They come as `one_hot_inverse` [rows, fields],
    `multi_hot_inverse` with its offsets and weights (field after field), and `sequence_N_inverse` [events, columns].
    """

    def __init__(self, layout: Layout, collections: list[Collection]) -> None:
        self._layout = layout
        self._pooled = [collection for collection in collections if collection.kind == "pooled"]
        self._distinct = [collection for collection in collections if collection.kind != "pooled"]
        tables = [table for collection in self._distinct for table in collection.tables]
        self._order = {table.name: place for place, table in enumerate(tables)}
        self._dynamic = np.array([table.dynamic for table in tables], bool)
        self._static = DistinctRows([None if table.dynamic else table.rows for table in tables])
        self._one_hot = [place for place, field in enumerate(layout.one_hot) if field.table in self._order]
        self._multi_hot = [place for place, field in enumerate(layout.multi_hot) if field.table in self._order]
        self._one_hot_index = {field.name: place for place, field in enumerate(layout.one_hot)}
        self._multi_hot_index = {field.name: place for place, field in enumerate(layout.multi_hot)}

    def outputs(self) -> dict[str, type]:
        """What `collate` gives beyond the block's own columns."""
        names = ["one_hot_inverse"] if self._distinct or self._layout.sequences else []
        names += [f"multi_hot_{part}" for part in ("inverse", "offsets", "weights") if self._multi_hot]
        for number in range(len(self._layout.sequences)):
            names += [f"sequence_{number}_{part}" for part in ("inverse", "lengths", "numbers", "time_buckets")]
        collections = [collection.name for collection in (*self._pooled, *self._distinct)]
        return {**dict.fromkeys(collections, Jagged), **dict.fromkeys(names, np.ndarray)}

    def collate(self, block: Block) -> dict[str, np.ndarray | Jagged]:
        result: dict[str, np.ndarray | Jagged] = {
            name: array for name, array in block.columns.items() if name != "one_hot"
        }
        for collection in self._pooled:
            result[collection.name] = self._pool(collection, block)
        if self._distinct or block.sequences:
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
            ids, counts, scales = _present(block.multi_hot[self._multi_hot_index[field.name]])
            values.append(ids)
            lengths.append(counts[None])
            weights.append(scales)
        return Jagged(
            [field.name for field in collection.fields],
            np.concatenate(values, dtype=np.int64) if len(values) > 1 else values[0],
            np.concatenate(lengths, dtype=np.int32) if len(lengths) > 1 else lengths[0],
            np.concatenate(weights) if collection.weighted else None,
        )

    def _deduplicate(self, block: Block) -> dict[str, np.ndarray | Jagged]:
        layout = self._layout
        lists = [_present(block.multi_hot[place]) for place in self._multi_hot]
        groups = [
            (block.columns["one_hot"][:, self._one_hot], [layout.one_hot[place].table for place in self._one_hot])
        ]
        groups += [
            (bag[0][:, None], [layout.multi_hot[place].table])
            for place, bag in zip(self._multi_hot, lists, strict=True)
        ]
        groups += [
            (part.arrays["ids"], list(spec.tables))
            for part, spec in zip(block.sequences, layout.sequences, strict=True)
        ]
        matrices = [(ids, np.array([self._order[table] for table in tables], np.int64)) for ids, tables in groups]
        values, counts, inverse = self._static.find(matrices)
        if self._dynamic.any():
            values = self._add_dynamic(matrices, values, counts, inverse)

        result: dict[str, np.ndarray | Jagged] = {"one_hot_inverse": inverse[0]}
        if lists:
            result["multi_hot_inverse"] = np.concatenate(inverse[1 : 1 + len(lists)]).ravel()
            result["multi_hot_offsets"] = offsets_of(np.concatenate([bag[1] for bag in lists])).astype(np.int32)
            result["multi_hot_weights"] = np.concatenate([bag[2] for bag in lists])
        for number, sequence_inverse in enumerate(inverse[1 + len(lists) :]):
            result[f"sequence_{number}_inverse"] = sequence_inverse
        bounds = offsets_of(counts)
        first = 0
        for collection in self._distinct:
            last = first + len(collection.tables)
            names = [table.name for table in collection.tables]
            result[collection.name] = Jagged(
                names, values[bounds[first] : bounds[last]], counts[first:last, None].astype(np.int32)
            )
            first = last
        return result

    def _add_dynamic(
        self,
        matrices: list[Matrix],
        values: np.ndarray,
        counts: np.ndarray,
        inverse: list[np.ndarray],
    ) -> np.ndarray:
        """Dynamic tables come last. Their keys take all 64 bits, so each table is hashed on its own."""
        found = [values]
        for table in np.flatnonzero(self._dynamic):
            uses = [
                (ids[:, column], target[:, column])
                for (ids, tables), target in zip(matrices, inverse, strict=True)
                for column in np.flatnonzero(tables == table)
            ]
            distinct, codes = factorize(np.concatenate([keys for keys, _ in uses]))
            real = distinct != MISSING
            numbered = ((np.cumsum(real) + counts.sum()) * real).take(codes)
            for (_, target), part in zip(
                uses, np.split(numbered, np.cumsum([len(keys) for keys, _ in uses])), strict=False
            ):
                target[:] = part
            found.append(distinct[real])
            counts[table] = len(found[-1])
        return np.concatenate(found)


def _present_by_column(matrix: np.ndarray, columns: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """These columns' IDs end to end without the missing ones, and as [columns, rows] whether each row has one."""
    if compiled.active():
        from jagline.batches.encode import kernels

        values = np.empty(len(columns) * len(matrix), np.int64)
        lengths = np.empty((len(columns), len(matrix)), np.int32)
        count = kernels.present_by_column(matrix, np.array(columns, np.int64), values, lengths.ravel())
        return values[:count], lengths
    ids = (matrix if len(columns) == matrix.shape[1] else matrix[:, columns]).T.astype(np.int64, order="C")
    present = ids != MISSING
    return ids.ravel() if present.all() else ids[present], present.astype(np.int32)


def _present(bag: Ragged) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A bag's IDs without the missing ones, how many each row has, and their weights."""
    ids = bag.arrays["ids"]
    weights = bag.arrays["weights"] if "weights" in bag.arrays else np.ones(len(ids), np.float32)
    present = ids != MISSING
    if present.all():
        return ids, bag.lengths, weights
    return ids[present], np.diff(offsets_of(present)[bag.offsets]), weights[present]
