"""Gives each ID one 64-bit key, however it was stored: 3, 3.0 and "3" are one ID, as are a string and its UTF-8 bytes.

An integer is its own key, in two's complement, and any other value is hashed. Stored vocabularies and hashed tables
depend on these keys, so any change needs a new `HASH_VERSION`, and the old one must keep working.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import entry_indices, is_text, numbers, offsets_of, ranges
from jagline.batches.keys import compiled
from jagline.batches.keys.hashing import GOLDEN, mix, salted

HASH_VERSION = 1
_FRACTION_SALT = 1
_POWERS_OF_TEN = 10 ** np.arange(20, dtype=np.uint64)
# Entry n is the mask of a word's lowest n bytes.
_LOW_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)


class ClassifiedKeys(NamedTuple):
    keys: np.ndarray  # uint64
    present: np.ndarray | None  # which values are present, or None if all are
    integral: np.ndarray | None  # which values are integers, or None if all are


def canonical_keys(array: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns each value's uint64 key, and which values are present, or None if all are.

    Null, NaN and empty text are missing.
    """
    keys, present, _ = classified_keys(array)
    return keys, present


def classified_keys(array: pa.Array) -> ClassifiedKeys:
    """Returns what `canonical_keys` does, and also which values are integers."""
    if pa.types.is_dictionary(array.type):
        null = pa.nulls(1, array.dictionary.type)
        keys, present, integral = classified_keys(pa.concat_arrays([array.dictionary, null]))
        indices = entry_indices(array)
        return ClassifiedKeys(
            keys.take(indices),
            None if present is None else present.take(indices),
            None if integral is None else integral.take(indices),
        )
    if is_text(array.type):
        return _text_keys(array)
    values, present = numbers(array)
    if values.dtype.kind != "f":
        wide = values if values.dtype.itemsize == 8 else values.astype(np.int64)
        return ClassifiedKeys(wide.view(np.uint64), present, None)
    values = values.astype(np.float64, copy=False)
    whole = (values == np.trunc(values)) & (values >= -(2.0**63)) & (values < 2.0**64)
    magnitudes = np.abs(np.where(whole, values, 0)).astype(np.uint64)
    keys = np.where(values < 0, -magnitudes, magnitudes)
    if whole.all():
        return ClassifiedKeys(keys, present, None)
    return ClassifiedKeys(np.where(whole, keys, salted(values.view(np.uint64), _FRACTION_SALT)), present, whole)


def _text_keys(array: pa.Array) -> ClassifiedKeys:
    if compiled.active() and len(array):
        return _compiled_text_keys(array)
    coded = array.cast(pa.large_binary()).fill_null(b"").dictionary_encode()
    distinct = coded.dictionary
    codes = coded.indices.to_numpy()
    if not len(distinct):
        return ClassifiedKeys(np.zeros(0, np.uint64), None, np.zeros(0, bool))
    offsets, data = _padded(*_text_buffers(distinct))
    starts = offsets[:-1]
    lengths = np.diff(offsets)
    keys = _hash_bytes(data, starts, lengths)
    integral = _overwrite_integers(keys, data, starts, lengths)
    present = None if lengths.all() else (lengths > 0)[codes]
    return ClassifiedKeys(keys[codes], present, integral[codes])


def _compiled_text_keys(array: pa.Array) -> ClassifiedKeys:
    from jagline.batches.encode import kernels

    offsets, data = _text_buffers(array)
    if array.null_count and np.diff(offsets)[array.is_null().to_numpy(zero_copy_only=False)].any():
        # Arrow allows a null to have bytes, which must not be read as an ID.
        offsets, data = _text_buffers(array.cast(pa.large_binary()).fill_null(b""))
    keys = np.empty(len(array), np.uint64)
    integral = np.empty(len(array), bool)
    # The kernel reads eight bytes at a time. Only the last few texts lie too near the buffer's end for that, so only
    # those are copied to a padded one.
    unpadded = max(int(np.searchsorted(offsets, offsets.dtype.type(len(data) - 8), "right")) - 1, 0)
    empty_texts = kernels.text_keys(offsets, data, keys[:unpadded], integral[:unpadded])
    empty_texts += kernels.text_keys(*_padded(offsets[unpadded:], data), keys[unpadded:], integral[unpadded:])
    present = (offsets[1:] > offsets[:-1]) if empty_texts else None
    return ClassifiedKeys(keys, present, integral)


def _text_buffers(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns a text array's offsets and bytes, without copying them."""
    _, offset_buffer, data_buffer = array.buffers()
    width = np.dtype(np.int32 if array.type in (pa.string(), pa.binary()) else np.int64)
    offsets = np.frombuffer(offset_buffer, width, len(array) + 1, width.itemsize * array.offset)
    return offsets, np.frombuffer(data_buffer or b"", np.uint8, int(offsets[-1]))


def _padded(offsets: np.ndarray, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a copy of these texts with eight zero bytes after them, so that the last can be read in whole words."""
    return offsets - offsets[0], np.concatenate([data[offsets[0] :], np.zeros(8, np.uint8)])


def _hash_bytes(data: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Hashes each text as mix(length + the sum of mix(word + GOLDEN * position)).

    The words are the text's little-endian 8-byte words, and their positions count from 1.
    """
    word_counts = np.maximum((lengths + 7) // 8, 1)
    positions = ranges(np.zeros_like(starts), word_counts)
    word_at_byte = np.ndarray((len(data) - 7,), "<u8", data, strides=(1,))
    words = word_at_byte[np.repeat(starts, word_counts) + 8 * positions]
    words &= _LOW_BYTES[np.minimum(np.repeat(lengths, word_counts) - 8 * positions, 8)]
    mixed = mix(words + GOLDEN * (positions + 1).astype(np.uint64))
    return mix(np.add.reduceat(mixed, offsets_of(word_counts)[:-1]) + lengths.astype(np.uint64))


def _overwrite_integers(keys: np.ndarray, data: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Gives each text that spells a 64-bit integer that integer's key, and returns which texts those are.

    The spelling must be exactly how the integer prints, so "007" and "+7" keep their hashes.
    """
    negative = data[starts] == ord("-")
    first_digit = starts + negative
    digit_counts = lengths - negative
    leading_digit = data[first_digit] - np.uint8(ord("0"))
    candidates = np.flatnonzero(
        (digit_counts >= 1) & (digit_counts <= 20) & (leading_digit <= 9) & ((leading_digit > 0) | (lengths == 1))
    )
    integral = np.zeros(len(keys), bool)
    if not len(candidates):
        return integral
    first_digit = first_digit[candidates]
    digit_counts = digit_counts[candidates]
    negative = negative[candidates]
    leading_digit = leading_digit[candidates]
    index = ranges(first_digit, digit_counts)
    bounds = offsets_of(digit_counts)[:-1]
    digits = data[index] - np.uint8(ord("0"))
    values = np.add.reduceat(
        digits * _POWERS_OF_TEN[np.repeat(first_digit + digit_counts - 1, digit_counts) - index], bounds
    )
    overflowed = (digit_counts == 20) & ((leading_digit > 1) | (values < _POWERS_OF_TEN[19]))
    exact = (np.maximum.reduceat(digits, bounds) <= 9) & ~overflowed & ~(negative & (values > np.uint64(2**63)))
    keys[candidates[exact]] = np.where(negative, -values, values)[exact]
    integral[candidates[exact]] = True
    return integral
