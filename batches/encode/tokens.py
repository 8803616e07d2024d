"""Free text as the 64-bit keys of its words and of their character n-grams, in any script.

Stored models rest on these keys, so any change needs a new `VERSION`, and the old one kept.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.encode.arrays import BadValueError, is_list, offsets_of
from jagline.batches.keys.hashing import GOLDEN, mix

VERSION = 1
_SPACE = ord(" ")
_NGRAM = 4
_FIRST_IDEOGRAPH = 0x2E80  # from here on, a word is often two characters with no space around it
_NGRAM_CHARACTERS = 160  # at the start of a text. They help with a title, and would swamp a description's words


class Tokens(NamedTuple):
    """Each key with the number of its text, in the order of the texts."""

    keys: np.ndarray
    owners: np.ndarray


def as_text(values: pa.Array) -> pa.Array:
    """A library may have typed a few cells of a column of words."""
    if isinstance(values, pa.DictionaryArray):
        values = values.dictionary_decode()
    if is_list(values.type):
        raise BadValueError(f"expected text, but found {values.type}.")
    try:
        return values.cast(pa.large_string())
    except pa.ArrowInvalid:
        return pa.array([cell and cell.decode(errors="replace") for cell in values.to_pylist()], pa.large_string())


def tokens(values: pa.Array, length: int) -> Tokens:
    """Of the first `length` characters of each text. Case, punctuation and the Unicode form do not count."""
    text = pc.utf8_slice_codeunits(as_text(values).fill_null(""), 0, length)
    text = pc.replace_substring_regex(pc.utf8_lower(pc.utf8_normalize(text, "NFKC")), r"[^\pL\pN\pM]+", " ")
    # Each text lies between spaces of its own, so no token reaches into the next.
    joined = "".join(f" {cell} " for cell in text.to_pylist())
    characters = np.frombuffer(joined.encode("utf-32-le"), np.uint32).astype(np.uint64)
    lengths = pc.utf8_length(text).to_numpy() + 2
    owners = np.repeat(np.arange(len(text)), lengths)
    is_early = np.arange(len(characters)) - offsets_of(lengths)[owners] < _NGRAM_CHARACTERS
    is_letter = characters != _SPACE
    word_starts, words = _words(characters, is_letter)
    is_ideograph = characters >= _FIRST_IDEOGRAPH
    pair_starts = np.flatnonzero(is_ideograph[:-1] & is_ideograph[1:])
    inside = [is_letter[place : len(characters) - _NGRAM + 1 + place] for place in range(1, _NGRAM - 1)]
    ngram_starts = np.flatnonzero(np.logical_and.reduce(inside))
    ngram_starts = ngram_starts[is_early[ngram_starts]]
    keys = np.concatenate([words, _runs(characters, pair_starts, 2), _runs(characters, ngram_starts, _NGRAM)])
    found_owners = owners[np.concatenate([word_starts, pair_starts, ngram_starts])]
    order = np.argsort(found_owners, kind="stable")
    return Tokens(keys[order], found_owners[order])


def _words(characters: np.ndarray, is_letter: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each word starts, and its key: the mixed sum of mix(character + GOLDEN * place)."""
    starts = np.flatnonzero(is_letter[1:] & ~is_letter[:-1]) + 1
    if not len(starts):
        return starts, characters[:0]
    lengths = np.flatnonzero(is_letter[:-1] & ~is_letter[1:]) + 1 - starts
    places = np.flatnonzero(is_letter) - np.repeat(starts, lengths)
    mixed = mix(characters[is_letter] + GOLDEN * (places + 1).astype(np.uint64))
    return starts, mix(np.add.reduceat(mixed, offsets_of(lengths)[:-1]))


def _runs(characters: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    keys = np.full(len(starts), length, np.uint64)
    for place in range(length):
        keys = keys * GOLDEN + characters[starts + place]
    return mix(keys)
