"""A hash map from any uint64 to a row number, which works on whole arrays."""

import numpy as np

from jagline.batches.keys import compiled
from jagline.batches.keys.hashing import mix

_CELLS_PER_BUCKET = 8  # With this many cells, a bucket's keys fill one cache line, and its flags fill one 64-bit word.
_REHASH_BUCKETS = 1 << 14
_SMALL_BITS = 17  # A map with fewer bits of buckets than this grows fourfold, so that it rehashes less often.
_ONE = np.uint64(1)
_ALL_USED = np.uint64(0x0101010101010101)


def _cell_of(flags: np.ndarray) -> np.ndarray:
    """Returns the position of the only byte that is 1 in each word."""
    return ((flags * np.uint64(0x0001020304050607)) >> np.uint64(56)).view(np.int64)


class IdMap:
    """A hash map from uint64 keys to integers, with buckets of eight cells.

    Buckets are at most half full on average, so nearly every key takes one probe. A key whose bucket is full moves on
    to the next, and `_passed` counts for each bucket the keys that have passed it. A search ends at a bucket that no
    key has passed. Removal undoes the counts, so there are no tombstones, and removals never slow the map down.
    """

    def __init__(self, value_limit: int) -> None:
        self._value_type = np.int32 if value_limit < 2**31 else np.int64
        self._size = 0
        self._allocate(bits=4)

    def __len__(self) -> int:
        return self._size

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Returns each key's value as int64, or -1 if it is absent."""
        if compiled.active():
            from jagline.embeddings.dynamic.kernels import find

            result: np.ndarray = find(keys, self._shift, self._keys, self._values, self._used, self._passed)
            return result
        cells = self._locate(keys, self._home_buckets(keys))
        values = self._values.take(cells).astype(np.int64, copy=False)
        values[cells < 0] = -1
        return values

    def insert(self, keys: np.ndarray, values: np.ndarray) -> None:
        """Adds distinct keys that are not in the map, with distinct values."""
        self._size += len(keys)
        if 2 * self._size > len(self._keys):
            self._grow()
        self._place(keys, values)

    def remove(self, keys: np.ndarray) -> None:
        """Removes distinct keys that are in the map."""
        buckets = self._home_buckets(keys)
        cells = self._locate(keys, buckets)
        self._used[cells] = False
        self._size -= len(keys)
        final_buckets = cells // _CELLS_PER_BUCKET
        while (moved := (buckets != final_buckets).nonzero()[0]).size:
            buckets = buckets[moved]
            final_buckets = final_buckets[moved]
            np.subtract.at(self._passed, buckets, np.int32(1))
            buckets = (buckets + 1) & self._bucket_mask

    def _allocate(self, bits: int) -> None:
        self._shift = np.uint64(64 - bits)
        self._bucket_mask = (1 << bits) - 1
        self._keys = np.zeros(_CELLS_PER_BUCKET << bits, np.uint64)
        self._values = np.zeros(_CELLS_PER_BUCKET << bits, self._value_type)
        self._used = np.zeros(_CELLS_PER_BUCKET << bits, np.bool_)
        self._passed = np.zeros(1 << bits, np.int32)

    def _grow(self) -> None:
        keys = self._keys
        values = self._values
        used = self._used
        bits = ((2 * self._size - 1) // _CELLS_PER_BUCKET).bit_length()
        self._allocate(bits + 1 if bits < _SMALL_BITS else bits)
        for start in range(0, len(keys), _REHASH_BUCKETS * _CELLS_PER_BUCKET):
            cells = start + used[start : start + _REHASH_BUCKETS * _CELLS_PER_BUCKET].nonzero()[0]
            self._place(keys[cells], values[cells])

    def _home_buckets(self, keys: np.ndarray) -> np.ndarray:
        # This takes the high bits, because all keys on one rank have the same `mix(key) % world_size`.
        return (mix(keys) >> self._shift).view(np.int64)

    def _probe(self, keys: np.ndarray, buckets: np.ndarray) -> np.ndarray:
        """Returns each key's cell if it is in the given bucket, and else -1."""
        stored_keys = self._keys.reshape(-1, _CELLS_PER_BUCKET).take(buckets, axis=0).reshape(-1)
        equal = stored_keys == keys.repeat(_CELLS_PER_BUCKET)
        flags = equal.view(np.uint64) & self._used.view(np.uint64).take(buckets)
        return np.where(flags, buckets * _CELLS_PER_BUCKET + _cell_of(flags), -1)

    def _locate(self, keys: np.ndarray, buckets: np.ndarray) -> np.ndarray:
        """Returns each key's cell or -1, searching onwards from its home bucket in `buckets`."""
        if compiled.active():
            from jagline.batches.keys import kernels

            cells = np.empty(len(keys), np.int64)
            kernels.locate_in_buckets(keys, buckets, self._keys, self._used, self._passed, cells)
            return cells
        cells = self._probe(keys, buckets)
        pending = (cells < 0).nonzero()[0]
        buckets = buckets[pending]
        for _ in range(self._bucket_mask):
            further = self._passed.take(buckets).nonzero()[0]
            if not further.size:
                break
            pending = pending[further]
            buckets = (buckets[further] + 1) & self._bucket_mask
            probed = self._probe(keys[pending], buckets)
            cells[pending] = probed
            absent = probed < 0
            pending = pending[absent]
            buckets = buckets[absent]
        return cells

    def _place(self, keys: np.ndarray, values: np.ndarray) -> None:
        buckets = self._home_buckets(keys)
        if compiled.active():
            from jagline.batches.keys import kernels

            cells = np.empty(len(keys), np.int64)
            kernels.claim_cells(buckets, self._used, self._passed, cells)
            self._keys[cells] = keys
            self._values[cells] = values
            return
        while len(keys):
            free = self._used.view(np.uint64).take(buckets) ^ _ALL_USED
            if not free.all():
                full = (free == 0).nonzero()[0]
                np.add.at(self._passed, buckets[full], np.int32(1))
                buckets[full] = (buckets[full] + 1) & self._bucket_mask
                continue
            # `free & -free` keeps only the first free cell of each bucket.
            cells = buckets * _CELLS_PER_BUCKET + _cell_of(free & (~free + _ONE))
            # Keys that want the same cell all write their value to it, and reading it back shows which one won.
            self._values[cells] = values
            won = self._values.take(cells) == values
            taken = cells[won]
            lost = (~won).nonzero()[0]
            self._keys[taken] = keys[won]
            self._used[taken] = True
            keys = keys[lost]
            values = values[lost]
            buckets = buckets[lost]
