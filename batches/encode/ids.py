"""IDs to table rows: by vocabulary, by hash or by identity. A dynamic table gets mixed keys instead of rows."""

from collections.abc import Hashable

import numpy as np
import pyarrow as pa
import xxhash

from jagline.batches.encode.arrays import BadValueError, entry_indices
from jagline.batches.encode.counts import IdCounts
from jagline.batches.encode.keys import classified_keys
from jagline.batches.encode.vocabulary import OOV_ROW, Vocabulary
from jagline.batches.keys.hashing import mix, salted
from jagline.configs.data import FeatureConfig
from jagline.configs.embedding import TableOptions
from jagline.configs.layout import hash_stacks

MISSING = -1
_KEPT_DICTIONARIES = 8  # the loader reads four row groups side by side, and they end at different times


def hashed_rows(keys: np.ndarray, size: int, stack: int = 0) -> np.ndarray:
    """Rows of the `stack`-th run of `size` rows. The top 32 bits scale to the range, which spares a division."""
    rows = salted(keys, stack)
    rows >>= np.uint64(32)
    rows *= np.uint64(size)
    rows >>= np.uint64(32)
    return rows.view(np.int64) + stack * size if stack else rows.view(np.int64)


def real_ids(array: pa.Array, feature: FeatureConfig) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    """As `classified_keys`, with the feature's padding counted as missing."""
    keys, present, integral = classified_keys(array)
    if feature.limit == 0:
        return keys, np.zeros(len(keys), bool), integral
    if feature.padding_below is not None:
        real = (keys if pa.types.is_uint64(array.type) else keys.view(np.int64)) >= feature.padding_below
        if integral is not None:
            real |= ~integral
        present = real if present is None else present & real
    return keys, present, integral


class IdEncoder:
    def __init__(
        self, feature: FeatureConfig, table: TableOptions, vocabulary: Vocabulary | None, oov_rate: float = 0.0
    ) -> None:
        """`oov_rate` is the share of training rows that get the out-of-vocabulary row whatever their ID."""
        self.oov_rate = oov_rate
        self._feature = feature
        self._table = table
        self._vocabulary = vocabulary
        limits = [feature.limit, table.size if table.encoding == "identity" else None]
        self._limit = min((limit for limit in limits if limit is not None), default=None)
        self.stacks = hash_stacks(table)
        self._entries: dict[Hashable, np.ndarray] = {}  # the rows of the latest dictionaries, by their content

    def encode(self, array: pa.Array, counts: IdCounts) -> np.ndarray:
        """Each value's row, or `MISSING`; with hash stacks, that many rows per value in turn."""
        if pa.types.is_dictionary(array.type):
            return self._encode_dictionary(array, counts)
        keys, present, integral = real_ids(array, self._feature)
        counts.ids += len(keys) if present is None else int(np.count_nonzero(present))
        if self._limit is not None and (integral is not None or keys.max(initial=0) >= self._limit):
            present = self._drop_out_of_range(array, keys, present, integral, counts)
        rows = self._rows(keys, present, counts)
        if present is None:
            return rows
        # True - 1 is 0 and False - 1 is all ones, so this writes MISSING without a branch per value.
        return rows | (np.repeat(present, self.stacks) if self.stacks > 1 else present).view(np.int8) - np.int8(1)

    def _encode_dictionary(self, array: pa.DictionaryArray, counts: IdCounts) -> np.ndarray:
        """Only the entries are hashed and looked up."""
        if self._limit is not None or self.stacks > 1:
            return self.encode(array.dictionary_decode(), counts)
        try:
            by_entry = self._entry_rows(array.dictionary)
        except BadValueError:  # which row has that entry, if any does?
            return self.encode(array.dictionary_decode(), counts)
        rows = by_entry.take(entry_indices(array))
        counts.ids += int(np.count_nonzero(rows != MISSING))
        if self._vocabulary is not None:
            counts.unseen += int(np.count_nonzero(rows == OOV_ROW))
        return rows

    def _entry_rows(self, dictionary: pa.Array) -> np.ndarray:
        """Each entry's row, and then `MISSING`. The chunks of a row group share a dictionary, which is encoded once."""
        digests = (xxhash.xxh3_128_digest(buffer or b"") for buffer in dictionary.buffers())
        content = dictionary.type, dictionary.offset, len(dictionary), *digests
        if (rows := self._entries.get(content)) is None:
            rows = self.encode(dictionary, IdCounts())
            rows = np.append(rows, rows.dtype.type(MISSING))
            # The dict is replaced and never changed, so threads need no lock.
            self._entries = dict([*self._entries.items(), (content, rows)][-_KEPT_DICTIONARIES:])
        return rows

    def _rows(self, keys: np.ndarray, present: np.ndarray | None, counts: IdCounts) -> np.ndarray:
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
        beyond = keys >= np.uint64(self._limit or 0)  # negative integers have huge keys
        if integral is not None:
            beyond |= ~integral
        if present is not None:
            beyond &= present
        if not beyond.any():
            return present
        if self._table.out_of_range == "fail":
            first = int(beyond.argmax())
            raise BadValueError(
                f"the ID {array[first].as_py()!r:.60} is not an integer from 0 to {(self._limit or 0) - 1}. Raise the "
                "table's size, choose another encoding, or set embedding.out_of_range=count to treat it as missing.",
                first,
            )
        found = keys[beyond if integral is None else beyond & integral]
        found = found if pa.types.is_uint64(array.type) else found.view(np.int64)
        extremes = (int(found.min()), int(found.max())) if len(found) else (None, None)
        counts.add(IdCounts(0, 0, int(np.count_nonzero(beyond)), *extremes))
        return ~beyond if present is None else present & ~beyond
