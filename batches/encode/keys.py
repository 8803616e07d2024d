"""One 64-bit key per ID, however it was stored: 3, 3.0 and "3" are one ID, as are a string and its UTF-8 bytes.

Integers are their own key, in two's complement. Other values are hashed. Vocabularies and hashed tables rest on these
keys, so any change needs a new `HASH_VERSION`, and the old one kept.
"""

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import entry_indices, is_text, numbers, offsets_of, ranges
from jagline.batches.keys import compiled
from jagline.batches.keys.hashing import GOLDEN, mix, salted

HASH_VERSION = 1
_FRACTION_SALT = 1
_POWERS_OF_TEN = 10 ** np.arange(20, dtype=np.uint64)
_LOW_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)


def canonical_keys(array: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """Each value's uint64 key, and which values are present (None: all). Null, NaN and empty text are missing."""
    keys, present, _ = classified_keys(array)
    return keys, present


def classified_keys(array: pa.Array) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    """As `canonical_keys`, and which values are integers (None: all)."""
    if pa.types.is_dictionary(array.type):
        null = pa.nulls(1, array.dictionary.type)
        keys, present, integral = classified_keys(pa.concat_arrays([array.dictionary, null]))
        indices = entry_indices(array)
        present, integral = (None if flags is None else flags.take(indices) for flags in (present, integral))
        return keys.take(indices), present, integral
    if is_text(array.type):
        return _text_keys(array)
    values, present = numbers(array)
    if values.dtype.kind != "f":
        return (values if values.dtype.itemsize == 8 else values.astype(np.int64)).view(np.uint64), present, None
    values = values.astype(np.float64, copy=False)
    whole = (values == np.trunc(values)) & (values >= -(2.0**63)) & (values < 2.0**64)
    magnitudes = np.abs(np.where(whole, values, 0)).astype(np.uint64)
    keys = np.where(values < 0, -magnitudes, magnitudes)
    if whole.all():
        return keys, present, None
    return np.where(whole, keys, salted(values.view(np.uint64), _FRACTION_SALT)), present, whole


def _text_keys(array: pa.Array) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    if compiled.active() and len(array):
        return _compiled_text_keys(array)
    coded = array.cast(pa.large_binary()).fill_null(b"").dictionary_encode()
    distinct = coded.dictionary
    codes = coded.indices.to_numpy()
    if not len(distinct):
        return np.zeros(0, np.uint64), None, np.zeros(0, bool)
    offsets, data = _padded(*_text_buffers(distinct))
    starts = offsets[:-1]
    lengths = np.diff(offsets)
    keys = _hash_bytes(data, starts, lengths)
    integral = _overwrite_integers(keys, data, starts, lengths)
    return keys[codes], None if lengths.all() else (lengths > 0)[codes], integral[codes]


def _compiled_text_keys(array: pa.Array) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    from jagline.batches.encode import kernels

    offsets, data = _text_buffers(array)
    if array.null_count and np.diff(offsets)[array.is_null().to_numpy(zero_copy_only=False)].any():
        offsets, data = _text_buffers(array.cast(pa.large_binary()).fill_null(b""))  # a null may own bytes
    keys = np.empty(len(array), np.uint64)
    integral = np.empty(len(array), bool)
    # Only the last few texts lack eight bytes after them, so only those are copied.
    safe = max(int(np.searchsorted(offsets, offsets.dtype.type(len(data) - 8), "right")) - 1, 0)
    empty = kernels.text_keys(offsets, data, keys[:safe], integral[:safe])
    empty += kernels.text_keys(*_padded(offsets[safe:], data), keys[safe:], integral[safe:])
    return keys, offsets[1:] > offsets[:-1] if empty else None, integral


def _text_buffers(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    _, offset_buffer, data_buffer = array.buffers()
    width = np.dtype(np.int32 if array.type in (pa.string(), pa.binary()) else np.int64)
    offsets = np.frombuffer(offset_buffer, width, len(array) + 1, width.itemsize * array.offset)
    return offsets, np.frombuffer(data_buffer or b"", np.uint8, int(offsets[-1]))


def _padded(offsets: np.ndarray, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """These texts alone, with eight more bytes, so that the last can be read by whole words."""
    return offsets - offsets[0], np.concatenate([data[offsets[0] :], np.zeros(8, np.uint8)])


def _hash_bytes(data: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """mix(length + the sum of mix(word + GOLDEN * place)) over little-endian 8-byte words, places counted from 1."""
    counts = np.maximum((lengths + 7) // 8, 1)
    places = ranges(np.zeros_like(starts), counts)
    unaligned = np.ndarray((len(data) - 7,), "<u8", data, strides=(1,))
    words = unaligned[np.repeat(starts, counts) + 8 * places]
    words &= _LOW_BYTES[np.minimum(np.repeat(lengths, counts) - 8 * places, 8)]
    mixed = mix(words + GOLDEN * (places + 1).astype(np.uint64))
    return mix(np.add.reduceat(mixed, offsets_of(counts)[:-1]) + lengths.astype(np.uint64))


def _overwrite_integers(keys: np.ndarray, data: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Gives text that is exactly how a 64-bit integer prints (so not "007" or "+7") that integer's key."""
    negative = data[starts] == ord("-")
    first = starts + negative
    digits = lengths - negative
    leading = data[first] - np.uint8(ord("0"))
    likely = np.flatnonzero((digits >= 1) & (digits <= 20) & (leading <= 9) & ((leading > 0) | (lengths == 1)))
    integral = np.zeros(len(keys), bool)
    if not len(likely):
        return integral
    first = first[likely]
    digits = digits[likely]
    negative = negative[likely]
    leading = leading[likely]
    index = ranges(first, digits)
    bounds = offsets_of(digits)[:-1]
    figures = data[index] - np.uint8(ord("0"))
    values = np.add.reduceat(figures * _POWERS_OF_TEN[np.repeat(first + digits - 1, digits) - index], bounds)
    overflowed = (digits == 20) & ((leading > 1) | (values < _POWERS_OF_TEN[19]))
    exact = (np.maximum.reduceat(figures, bounds) <= 9) & ~overflowed & ~(negative & (values > np.uint64(2**63)))
    keys[likely[exact]] = np.where(negative, -values, values)[exact]
    integral[likely[exact]] = True
    return integral
