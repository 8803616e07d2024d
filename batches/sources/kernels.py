"""The Numba kernels of `dictionary_pages.py`. Import this only where `compiled.active()`.

They read a file's bytes, so unlike other kernels they check every bound. `words[n]` is the word at byte `n`.
"""

import numpy as np
from numba import uint64

from jagline.batches.keys.kernels import Array, kernel


@kernel
def split_entries(words: Array, size: int, offsets: Array, text_words: Array) -> bool:
    """Puts texts end to end that each follow their 4-byte length. False if `size` bytes hold too few."""
    at = np.int64(0)
    end = np.int64(0)
    offsets[0] = 0
    for entry in range(1, len(offsets)):
        length = np.int64(words[uint64(at)] & uint64(0xFFFFFFFF))
        at += 4
        if at + length > size:
            return False
        for byte in range(0, length, 8):
            text_words[uint64(end + byte)] = words[uint64(at + byte)]
        at += length
        end += length
        offsets[entry] = end
    return True


@kernel
def unpack_runs(words: Array, size: int, bits: int, numbers: Array) -> bool:
    """Fills `numbers`, which have up to 32 `bits` each. False if `size` bytes hold too few."""
    mask = (uint64(1) << uint64(bits)) - uint64(1)
    at = np.int64(0)
    done = np.int64(0)
    while done < len(numbers):
        header = np.int64(0)
        shift = 0
        byte = np.int64(128)
        while byte >= 128:
            if at >= size or shift > 28:
                return False
            byte = np.int64(words[at] & uint64(255))
            header |= (byte & 127) << shift
            shift += 7
            at += 1
        if header & 1:
            count = min(8 * (header >> 1), len(numbers) - done)
            if 8 * at + count * bits > 8 * size:
                return False
            for index in range(count):
                bit = uint64(8 * at + index * bits)
                numbers[uint64(done + index)] = (words[bit >> uint64(3)] >> (bit & uint64(7))) & mask
            at += (header >> 1) * bits
        else:
            count = min(header >> 1, len(numbers) - done)
            if at + (bits + 7) // 8 > size:
                return False
            numbers[done : done + count] = words[at] & mask
            at += (bits + 7) // 8
        done += count
    return True
