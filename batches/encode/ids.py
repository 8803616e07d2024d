"""Maps IDs to table rows: by vocabulary, by hash or by identity. A dynamic table gets hashed keys instead of rows."""

from collections.abc import Hashable

import numpy as np
import pyarrow as pa
import xxhash

from jagline.batches.encode.arrays import BadValueError, entry_indices
from jagline.batches.encode.counts import IdCounts
from jagline.batches.encode.keys import ClassifiedKeys, classified_keys
from jagline.batches.encode.vocabulary import OOV_ROW, Vocabulary
from jagline.batches.keys.hashing import mix, salted
from jagline.configs.data import FeatureConfig
from jagline.configs.embedding import TableOptions
from jagline.configs.layout import hash_stacks

MISSING = -1
# The loader reads four row groups side by side, and they end at different times, so twice as many are cached.
_KEPT_DICTIONARIES = 8


def hashed_rows(keys: np.ndarray, size: int, stack: int = 0) -> np.ndarray:
    """Hashes keys to the rows of one hash stack, where stack number `stack` starts at row `stack * size`.

    The hash's top 32 bits are scaled to the range by a multiplication, which is faster than a division.
    """
    rows = salted(keys, stack)
    rows >>= np.uint64(32)
    rows *= np.uint64(size)
    rows >>= np.uint64(32)
    return rows.view(np.int64) + stack * size if stack else rows.view(np.int64)


def real_ids(array: pa.Array, feature: FeatureConfig) -> ClassifiedKeys:
    """Returns the values' keys as `classified_keys` does, but counts the feature's padding as missing."""
    keys, present, integral = classified_keys(array)
    if feature.limit == 0:
        return ClassifiedKeys(keys, np.zeros(len(keys), bool), integral)
    if feature.padding_below is not None:
        real = (keys if pa.types.is_uint64(array.type) else keys.view(np.int64)) >= feature.padding_below
        if integral is not None:
            real |= ~integral
        present = real if present is None else present & real
    return ClassifiedKeys(keys, present, integral)


class IdEncoder:
    """Maps one column's IDs to the rows of its table. Threads may share it.

    `oov_rate` is the share of training rows that get the out-of-vocabulary row whatever their ID is.
    """

    def __init__(
        self, feature: FeatureConfig, table: TableOptions, vocabulary: Vocabulary | None, oov_rate: float = 0.0
    ) -> None:
        self.oov_rate = oov_rate
        self._feature = feature
        self._table = table
        self._vocabulary = vocabulary
        limits = [feature.limit, table.size if table.encoding == "identity" else None]
        self._limit = min((limit for limit in limits if limit is not None), default=None)
        self.stacks = hash_stacks(table)
        # This caches the table rows of the latest Arrow dictionaries, by their content.
        self._dictionary_cache: dict[Hashable, np.ndarray] = {}

    def encode(self, array: pa.Array, counts: IdCounts) -> np.ndarray:
        """Returns each value's table row, or `MISSING`. With several hash stacks, each value has one row in each."""
        if pa.types.is_dictionary(array.type):
            return self._encode_dictionary(array, counts)
        keys, present, integral = real_ids(array, self._feature)
        counts.ids += len(keys) if present is None else int(np.count_nonzero(present))
        if self._limit is not None and (integral is not None or keys.max(initial=0) >= self._limit):
            present = self._drop_out_of_range(array, keys, present, integral, counts)
        rows = self._table_rows(keys, present, counts)
        if present is None:
            return rows
        if self.stacks > 1:
            present = np.repeat(present, self.stacks)
        # This is `np.where(present, rows, MISSING)` without a branch for each value: False - 1 has all bits set.
        return rows | (present.view(np.int8) - np.int8(1))

    def _encode_dictionary(self, array: pa.DictionaryArray, counts: IdCounts) -> np.ndarray:
        """Encodes a dictionary array by looking up only the dictionary's entries."""
        if self._limit is not None or self.stacks > 1:
            return self.encode(array.dictionary_decode(), counts)
        try:
            by_entry = self._dictionary_rows(array.dictionary)
        except BadValueError:  # Decoding finds the row that has the bad entry, if any row does.
            return self.encode(array.dictionary_decode(), counts)
        rows = by_entry.take(entry_indices(array))
        counts.ids += int(np.count_nonzero(rows != MISSING))
        if self._vocabulary is not None:
            counts.unseen += int(np.count_nonzero(rows == OOV_ROW))
        return rows

    def _dictionary_rows(self, dictionary: pa.Array) -> np.ndarray:
        """Returns the table row of each entry of the dictionary, followed by `MISSING` for nulls.

        The chunks of a row group share one dictionary, so the result is cached.
        """
        digests = (xxhash.xxh3_128_digest(buffer or b"") for buffer in dictionary.buffers())
        content = dictionary.type, dictionary.offset, len(dictionary), *digests
        if (rows := self._dictionary_cache.get(content)) is None:
            rows = self.encode(dictionary, IdCounts())
            rows = np.append(rows, rows.dtype.type(MISSING))
            # The dict is replaced and never changed, so threads need no lock.
            self._dictionary_cache = dict([*self._dictionary_cache.items(), (content, rows)][-_KEPT_DICTIONARIES:])
        return rows

    def _table_rows(self, keys: np.ndarray, present: np.ndarray | None, counts: IdCounts) -> np.ndarray:
        if self._vocabulary is not None:
            rows = self._vocabulary.lookup(keys)
            oov = rows == OOV_ROW
            counts.unseen += int(np.count_nonzero(oov if present is None else oov & present))
            return rows
        if self._table.encoding == "hash":
            stacks = [hashed_rows(keys, self._table.size or 1, stack) for stack in range(self.stacks)]
            return stacks[0] if self.stacks == 1 else np.stack(stacks, 1).ravel()
        if self._table.encoding == "identity":
            return keys.view(np.int64)
        mixed = mix(keys).view(np.int64)
        if (reserved := mixed == MISSING).any():
            raise BadValueError("this one ID is reserved in dynamic tables. Replace it.", int(reserved.argmax()))
        return mixed

    def _drop_out_of_range(
        self,
        array: pa.Array,
        keys: np.ndarray,
        present: np.ndarray | None,
        integral: np.ndarray | None,
        counts: IdCounts,
    ) -> np.ndarray | None:
        """Returns `present` without the IDs that are out of range, which it counts. It may refuse them instead."""
        outside = keys >= np.uint64(self._limit or 0)  # Negative integers have huge keys, so this catches them too.
        if integral is not None:
            outside |= ~integral
        if present is not None:
            outside &= present
        if not outside.any():
            return present
        if self._table.out_of_range == "fail":
            first = int(outside.argmax())
            raise BadValueError(
                f"the ID {array[first].as_py()!r:.60} is not an integer from 0 to {(self._limit or 0) - 1}. Raise the "
                "table's size, choose another encoding, or set embedding.out_of_range=count to treat it as missing.",
                first,
            )
        integers = keys[outside if integral is None else outside & integral]
        if not pa.types.is_uint64(array.type):
            integers = integers.view(np.int64)
        smallest = int(integers.min()) if len(integers) else None
        largest = int(integers.max()) if len(integers) else None
        counts.add(IdCounts(out_of_range=int(np.count_nonzero(outside)), smallest=smallest, largest=largest))
        return ~outside if present is None else present & ~outside
