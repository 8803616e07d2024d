"""Turns free text, in any script, into the 64-bit keys of its words and character n-grams.

Stored models depend on these keys, so any change needs a new `VERSION`, and the old one must keep working.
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
# The CJK scripts start at this code point. Their words often have two characters, and no spaces around them.
_FIRST_IDEOGRAPH = 0x2E80
# Only this many characters at the start of a text give n-grams, which help with a title but would swamp the words of a
# long description.
_NGRAM_CHARACTERS = 160


class Tokens(NamedTuple):
    """The keys of some texts' tokens, in the order of the texts. `owners` holds the index of each token's text."""

    keys: np.ndarray
    owners: np.ndarray


def as_text(values: pa.Array) -> pa.Array:
    """Returns the values as strings, even if a library read some cells as numbers or saved them as bytes."""
    if isinstance(values, pa.DictionaryArray):
        values = values.dictionary_decode()
    if is_list(values.type):
        raise BadValueError(f"expected text, but found {values.type}.")
    try:
        return values.cast(pa.large_string())
    except pa.ArrowInvalid:
        return pa.array([cell and cell.decode(errors="replace") for cell in values.to_pylist()], pa.large_string())


def tokens(values: pa.Array, length: int) -> Tokens:
    """Returns the tokens of each text's first `length` characters, ignoring case, punctuation and the Unicode form."""
    text = pc.utf8_slice_codeunits(as_text(values).fill_null(""), 0, length)
    text = pc.replace_substring_regex(pc.utf8_lower(pc.utf8_normalize(text, "NFKC")), r"[^\pL\pN\pM]+", " ")
    # Each text gets a space on both sides, so that no token reaches into the next text.
    joined = "".join(f" {cell} " for cell in text.to_pylist())
    characters = np.frombuffer(joined.encode("utf-32-le"), np.uint32).astype(np.uint64)
    lengths = pc.utf8_length(text).to_numpy() + 2
    owners = np.repeat(np.arange(len(text)), lengths)
    is_early = np.arange(len(characters)) - offsets_of(lengths)[owners] < _NGRAM_CHARACTERS
    is_letter = characters != _SPACE
    word_starts, words = _words(characters, is_letter)
    is_ideograph = characters >= _FIRST_IDEOGRAPH
    pair_starts = np.flatnonzero(is_ideograph[:-1] & is_ideograph[1:])
    # An n-gram may begin or end with a space, but has none inside.
    inside = [is_letter[position : len(characters) - _NGRAM + 1 + position] for position in range(1, _NGRAM - 1)]
    ngram_starts = np.flatnonzero(np.logical_and.reduce(inside))
    ngram_starts = ngram_starts[is_early[ngram_starts]]
    keys = np.concatenate(
        [words, _ngram_keys(characters, pair_starts, 2), _ngram_keys(characters, ngram_starts, _NGRAM)]
    )
    token_owners = owners[np.concatenate([word_starts, pair_starts, ngram_starts])]
    order = np.argsort(token_owners, kind="stable")
    return Tokens(keys[order], token_owners[order])


def _words(characters: np.ndarray, is_letter: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each word starts, and its key, which is mix(the sum of mix(character + GOLDEN * position))."""
    starts = np.flatnonzero(is_letter[1:] & ~is_letter[:-1]) + 1
    if not len(starts):
        return starts, characters[:0]
    lengths = np.flatnonzero(is_letter[:-1] & ~is_letter[1:]) + 1 - starts
    positions = np.flatnonzero(is_letter) - np.repeat(starts, lengths)
    mixed = mix(characters[is_letter] + GOLDEN * (positions + 1).astype(np.uint64))
    return starts, mix(np.add.reduceat(mixed, offsets_of(lengths)[:-1]))


def _ngram_keys(characters: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """Returns the key of the `length` characters at each of `starts`."""
    keys = np.full(len(starts), length, np.uint64)
    for position in range(length):
        keys = keys * GOLDEN + characters[starts + position]
    return mix(keys)
