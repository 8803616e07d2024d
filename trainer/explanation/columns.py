"""How a model reads its columns: which ones move together, and in what form rows can be mixed with the background."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.features.columns import InputColumn
from jagline.batches.features.registry import features_of, sequences_of
from jagline.batches.features.transforms.derived import transforms_of
from jagline.configs.run import RunConfig

_TYPES_THAT_READ_KEYS = ("id", "cross", "count", "label_rate", "contains")
_TYPES_THAT_READ_SECONDS = ("time", "difference")


class Form(Enum):
    """A form of a column's values that the encoder reads exactly as it reads the values themselves."""

    KEYS = "the 64-bit keys of IDs"
    NUMBERS = "floats"
    SECONDS = "whole seconds since 1970"
    # Free text, and whatever a user's own feature reads that is no number, has no other form.
    AS_GIVEN = "the values themselves"


def column_forms(config: RunConfig) -> dict[str, Form]:
    """Returns the form of each column that the encoder reads."""
    wanted = defaultdict[str, set[Form]](set)
    for reader_type, columns in _readers(config):
        for column in columns:
            wanted[column.name].add(_form_read_by(reader_type, column))
    forms = {}
    for name, candidates in wanted.items():
        if Form.AS_GIVEN in candidates:
            forms[name] = Form.AS_GIVEN
        else:
            # A column that is read in two ways, such as an ID and a ratio's operand, holds numbers.
            forms[name] = candidates.pop() if len(candidates) == 1 else Form.NUMBERS
    return forms


def parallel_lists(config: RunConfig) -> list[list[str]]:
    """Returns each set of list columns whose entries lie side by side: a sequence's, or IDs and their weights."""
    links = [[*sequence.columns, *filter(None, [sequence.times])] for sequence in config.sequences.values()]
    links += [[column.name for column in columns if column.listed] for _, columns in _readers(config)]
    return connected(links)


def connected(links: Iterable[Sequence[str]]) -> list[list[str]]:
    """Returns the sets of names that the links join, directly or through others, each in order of appearance."""
    group_of: dict[str, list[str]] = {}
    for link in filter(None, links):
        merged = list(dict.fromkeys(member for name in link for member in group_of.get(name, [name])))
        group_of.update(dict.fromkeys(merged, merged))
    return list({group[0]: group for group in group_of.values()}.values())


def in_form(column: pa.Array, form: Form, listed: bool) -> pa.Array:
    """Returns the column with its values, or the entries of its lists, in `form`."""
    if form is Form.AS_GIVEN:
        return column
    if not listed:
        return _values_in_form(column, form)
    if not arrays.is_list(column.type):  # A lone ID is a list of one, and a null is an empty list.
        return as_lists(_values_in_form(column.drop_null(), form), np.asarray(column.is_valid(), np.int64))
    entries, lengths, _ = arrays.ListCutter(None).cut(column)
    return as_lists(_values_in_form(entries, form), lengths)


def as_lists(entries: pa.Array, lengths: np.ndarray) -> pa.Array:
    return pa.LargeListArray.from_arrays(arrays.offsets_of(lengths), entries)


def _values_in_form(values: pa.Array, form: Form) -> pa.Array:
    if form is Form.NUMBERS:
        return pa.array(arrays.floats(values).astype(np.float64), from_pandas=True)
    if form is Form.SECONDS:
        converted, present = arrays.seconds(values)
    else:
        converted, present = canonical_keys(values)
        # `padding_below` compares signed integers. The hash of a text may be negative, and is still no padding.
        if not (arrays.is_text(values.type) or pa.types.is_uint64(values.type)):
            converted = converted.view(np.int64)
    return pa.array(converted, mask=None if present is None else ~present)


def _readers(config: RunConfig) -> Iterator[tuple[str | None, list[InputColumn]]]:
    """Yields the type of each feature, transform and sequence, with the raw columns that it reads."""
    readers = [(feature.config.type, feature.inputs()) for feature in features_of(config).values()]
    readers += [(transform.config.type, transform.inputs()) for transform in transforms_of(config)]
    readers += [("time", sequence.inputs()) for sequence in sequences_of(config)]
    for reader_type, columns in readers:
        yield reader_type, [column for column in columns if column.name not in config.transforms]


def _form_read_by(reader_type: str | None, column: InputColumn) -> Form:
    if column.kind == "number":
        return Form.NUMBERS
    if column.kind == "id" and reader_type in _TYPES_THAT_READ_KEYS:
        return Form.KEYS
    if column.kind == "time" and reader_type in _TYPES_THAT_READ_SECONDS:
        return Form.SECONDS
    return Form.AS_GIVEN
