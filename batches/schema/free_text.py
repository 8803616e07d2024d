"""Tells columns of free text from columns of string IDs."""

import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.encode.tokens import as_text
from jagline.batches.schema.contract import sampled_values
from jagline.batches.schema.profile import ColumnProfile
from jagline.batches.schema.roles import ID_WORDS, words
from jagline.batches.sources.base import Source
from jagline.configs.data import FeatureConfig

_TEXT_WORDS = {"title", "description", "text", "review", "comment", "query", "summary", "headline", "caption", "body"}
_SAMPLED_ROWS = 4096
_JUDGED_CHARACTERS = 200
# A column with fewer values, which recur, holds categories, however long their names are.
_FEWEST_VALUES = 100
_FEWEST_UNIQUE_VALUES = 8
# A word is letters between spaces, or two characters of a script that has no spaces.
_WORDS = (r"\s\pP?\pL[\pL\pM'\x{2019}-]+\pP*\s", r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{2}")


def find_free_text(source: Source, profiles: dict[str, ColumnProfile]) -> dict[str, FeatureConfig]:
    """Returns a text feature for each of these string columns that holds free text."""
    distinct = {column: profile.counter.distinct for column, profile in profiles.items() if profile.counter}
    varied = [
        column
        for column, count in distinct.items()
        if count >= _FEWEST_VALUES or count >= max(profiles[column].values / 2, _FEWEST_UNIQUE_VALUES)
    ]
    features = {}
    for column, values in sampled_values(source, varied, _SAMPLED_ROWS).items():
        recurs = distinct[column] < profiles[column].values / 2
        if _reads_as_prose(column, pc.unique(as_text(values).drop_null()), recurs):
            features[column] = FeatureConfig(type="text", as_id=recurs)
    return features


def _reads_as_prose(column: str, values: pa.Array, recurs: bool) -> bool:
    """Returns whether the values have enough words to be text.

    Values that recur need more. Names of places or brands have a word or two, and lose nothing by being IDs.
    """
    spaced = pc.replace_substring_regex(pc.utf8_slice_codeunits(values, 0, _JUDGED_CHARACTERS), r"^|\s+|$", "  ")
    mean_words = max(pc.mean(pc.count_substring_regex(spaced, word)).as_py() or 0 for word in _WORDS)
    name = words(column)
    if name and name[-1] in ID_WORDS:
        return False
    if _TEXT_WORDS & set(name) or ("name" in name and not recurs and "user" not in name):
        return bool(mean_words >= 0.8)
    return bool(mean_words >= (2.8 if recurs else 1.5))
