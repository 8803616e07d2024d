"""The 64-bit mixer behind every hash. Stored runs depend on its exact values."""

import numpy as np

# This is 2**64 divided by the golden ratio, SplitMix64's increment.
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9
SECOND_MULTIPLIER = 0x94D049BB133111EB


def mix(keys: np.ndarray) -> np.ndarray:
    """Applies SplitMix64's finaliser, a bijection of uint64 that spreads nearby keys evenly."""
    mixed = keys ^ (keys >> np.uint64(30))
    mixed *= np.uint64(FIRST_MULTIPLIER)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(SECOND_MULTIPLIER)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def unmix(mixed: np.ndarray) -> np.ndarray:
    """Inverts `mix`."""
    keys = mixed ^ (mixed >> np.uint64(31)) ^ (mixed >> np.uint64(62))
    keys *= np.uint64(pow(SECOND_MULTIPLIER, -1, 2**64))
    keys ^= (keys >> np.uint64(27)) ^ (keys >> np.uint64(54))
    keys *= np.uint64(pow(FIRST_MULTIPLIER, -1, 2**64))
    keys ^= (keys >> np.uint64(30)) ^ (keys >> np.uint64(60))
    return keys


def salted(keys: np.ndarray, salt: int) -> np.ndarray:
    """Hashes non-negative integer keys. Each salt gives an independent hash."""
    return mix(keys.astype(np.uint64, copy=False) + np.uint64((salt + 1) * int(GOLDEN) % 2**64))


def salted_number(key: int, salt: int) -> int:
    """Computes `salted` for one key, without the cost of making an array."""
    mixed = (key + (salt + 1) * int(GOLDEN)) % 2**64
    mixed = (mixed ^ mixed >> 30) * FIRST_MULTIPLIER % 2**64
    mixed = (mixed ^ mixed >> 27) * SECOND_MULTIPLIER % 2**64
    return mixed ^ mixed >> 31


def uniform(keys: np.ndarray, salt: int) -> np.ndarray:
    """Hashes each key to a number in [0, 1), which is the same on every machine."""
    return (salted(keys, salt) >> np.uint64(11)) * 2.0**-53
