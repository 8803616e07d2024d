"""The Numba kernels of `dictionary_pages.py`. Import this module only if `compiled.active()`.

They read a file's bytes, so unlike other kernels they check every bound. `words[n]` is the 8-byte word that starts at
byte `n`.
"""

import numpy as np
from numba import uint64

from jagline.batches.keys.kernels import Array, kernel


@kernel
def split_entries(words: Array, size: int, offsets: Array, text_words: Array) -> bool:
    """Converts texts that each follow a 4-byte length into Arrow's offsets and data buffer.

    Returns False if the `size` bytes of input end too early.
    """
    position = np.int64(0)
    end = np.int64(0)
    offsets[0] = 0
    for entry in range(1, len(offsets)):
        length = np.int64(words[uint64(position)] & uint64(0xFFFFFFFF))
        position += 4
        if position + length > size:
            return False
        for byte in range(0, length, 8):
            text_words[uint64(end + byte)] = words[uint64(position + byte)]
        position += length
        end += length
        offsets[entry] = end
    return True


@kernel
def unpack_runs(words: Array, size: int, bits: int, numbers: Array) -> bool:
    """Decodes Parquet's hybrid of run-length and bit-packed runs into `numbers`, of up to 32 `bits` each.

    Returns False if the `size` bytes of input end too early.
    """
    mask = (uint64(1) << uint64(bits)) - uint64(1)
    position = np.int64(0)
    done = np.int64(0)
    while done < len(numbers):
        # Each run starts with a varint, whose lowest bit says whether the run is bit-packed.
        header = np.int64(0)
        shift = 0
        byte = np.int64(128)
        while byte >= 128:
            if position >= size or shift > 28:
                return False
            byte = np.int64(words[position] & uint64(255))
            header |= (byte & 127) << shift
            shift += 7
            position += 1
        if header & 1:
            count = min(8 * (header >> 1), len(numbers) - done)
            if 8 * position + count * bits > 8 * size:
                return False
            for index in range(count):
                bit = uint64(8 * position + index * bits)
                numbers[uint64(done + index)] = (words[bit >> uint64(3)] >> (bit & uint64(7))) & mask
            position += (header >> 1) * bits
        else:
            count = min(header >> 1, len(numbers) - done)
            if position + (bits + 7) // 8 > size:
                return False
            numbers[done : done + count] = words[position] & mask
            position += (bits + 7) // 8
        done += count
    return True
