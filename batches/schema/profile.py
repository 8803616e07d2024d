"""What the profile pass learns about one column: counts, samples, nulls and list lengths."""

import json
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays
from jagline.batches.encode.arrays import BadValueError, ListCutter
from jagline.batches.encode.ids import real_ids
from jagline.batches.features.registry import feature_of
from jagline.batches.keys.hashing import salted
from jagline.batches.schema.counter import KeyCounter
from jagline.configs.data import FeatureConfig

_SAMPLED_ROWS = 200_000
_SAMPLED_LISTS = 4096
_SAMPLED_ENTRIES = 4096
SAMPLE_SALT = 11
_TALLIES = ("rows", "values", "missing", "minimum", "maximum", "whole", "rising", "falling")
_LIST_TALLIES = ("shortest", "longest", "length_signature")


class ColumnProfile:
    """Statistics of one column. For a list column, its values are the entries of its lists.

    `capacity` is the most distinct IDs to count exactly, and 0 counts none.
    """

    def __init__(self, kind: pa.DataType, feature: FeatureConfig, capacity: int) -> None:
        self.is_list = arrays.is_list(kind)
        self.value_type = kind.value_type if self.is_list else kind
        self.rows = 0
        self.values = 0  # not counting the missing ones
        self.missing = 0
        self.minimum = np.inf
        self.maximum = -np.inf
        self.whole = True  # False once a value has a fraction
        # These count the steps up and down between neighbouring values, within a list or from row to row.
        self.rising = 0
        self.falling = 0
        self.shortest = np.inf  # among the lists that are not empty
        self.longest = 0
        self.length_signature = 0  # equal for two columns whose lengths agree in every row
        self._counter = KeyCounter(capacity) if capacity else None
        self._kind = kind
        self._feature = feature
        typed = feature_of("column", feature) if feature.type else None
        self._numeric = not arrays.is_text(self.value_type) or (typed is not None and typed.value_kind == "number")
        self._holds_ids = typed is not None and typed.table is not None
        # Lists of text are sampled to find their padding.
        self._samples_text = not self._numeric and (self.is_list or (typed is not None and typed.ordered))
        self.takes_dictionaries = not (self._numeric or self._samples_text)
        self._samples: list[pa.Array] = []
        # This has the counts of the latest rows, which `_counter` does not have yet.
        self._dictionary: _EntryCounts | None = None

    @property
    def counter(self) -> KeyCounter | None:
        self._count_entries()
        return self._counter

    def add(self, array: pa.Array, row_ids: np.ndarray, draws: np.ndarray) -> None:
        """Adds rows. `draws` has a uniform number from 0 to the pass's rows for each, and the lowest are sampled."""
        self.rows += len(array)
        if pa.types.is_dictionary(array.type) and self.takes_dictionaries and self._counter is not None:
            self._add_coded(array)
            return
        entries = array
        lengths = None
        if self.is_list:
            entries, lengths, _ = ListCutter(None).cut(array)
            self.shortest = min(self.shortest, int(lengths[lengths > 0].min(initial=1 << 62)))
            self.longest = max(self.longest, int(lengths.max(initial=0)))
            signature = (salted(row_ids, SAMPLE_SALT + 1) * lengths.astype(np.uint64)).sum()
            self.length_signature = (self.length_signature + int(signature)) % 2**64
        try:
            present = self._add_numbers(entries, lengths) if self._numeric else None
            if self.counter is not None and (self.whole or self._holds_ids):
                keys, present, _ = real_ids(entries, self._feature)
                self.counter.add(keys.copy() if present is None else keys[present])
        except BadValueError as error:
            error.row = error.row if lengths is None else arrays.row_of_entry(error.row, lengths)
            raise
        count = len(entries) if present is None else int(np.count_nonzero(present))
        self.values += count
        self.missing += len(entries) - count
        if self._numeric or self._samples_text:
            sample = array.filter(draws < (_SAMPLED_LISTS if self.is_list else _SAMPLED_ROWS))
            if self._samples_text:
                self._samples.append(sample.cast(self._kind))
            elif self.is_list:
                values, kept, _ = ListCutter(_SAMPLED_ENTRIES).cut(sample)
                self._samples.append(pa.LargeListArray.from_arrays(arrays.offsets_of(kept), _as_floats(values)))
            else:
                self._samples.append(_as_floats(sample))

    def sample(self) -> pa.Array:
        """Returns rows drawn evenly from the column, with numbers as float64 and text as it is."""
        return pa.concat_arrays(self._samples)

    def sampled_values(self) -> np.ndarray:
        """Returns the sample's numbers as one flat array, without the missing ones."""
        sample = self.sample()
        values = arrays.floats(sample.flatten() if self.is_list else sample)
        return np.asarray(values[~np.isnan(values)])

    def state(self) -> dict[str, np.ndarray]:
        """Returns the profile as arrays, which `load` reads on another rank."""
        tallies = json.dumps({name: getattr(self, name) for name in (*_TALLIES, *_LIST_TALLIES)}).encode()
        state = {"tallies": np.frombuffer(tallies, np.uint8), **(self.counter.state() if self.counter else {})}
        if self._samples:
            batch = pa.record_batch([self.sample()], ["sample"])
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            state["sample"] = np.frombuffer(sink.getvalue(), np.uint8)
        return state

    def load(self, state: Mapping[str, np.ndarray]) -> None:
        vars(self).update(json.loads(state["tallies"].tobytes()))
        if self.counter is not None:
            self.counter.load(state)
        if "sample" in state:
            self._samples = [pa.ipc.open_stream(pa.py_buffer(state["sample"])).read_next_batch().column(0)]

    def _add_coded(self, array: pa.DictionaryArray) -> None:
        """Counts rows by dictionary entry for as long as they share a dictionary, as a row group's chunks do."""
        if self._dictionary is None or not self._dictionary.entries.equals(array.dictionary):
            self._count_entries()
            self._dictionary = _EntryCounts(array.dictionary, self._feature)
        count = self._dictionary.add(array)
        self.values += count
        self.missing += len(array) - count

    def _count_entries(self) -> None:
        if self._dictionary is not None and self._counter is not None:
            self._counter.add(*self._dictionary.tally())
            self._dictionary = None

    def _add_numbers(self, entries: pa.Array, lengths: np.ndarray | None) -> np.ndarray | None:
        """Updates the range and the order of the values, and returns which are present, or None if all are."""
        values, present = arrays.numbers(entries)
        if values.dtype.kind == "f":
            arrays.floats(entries)  # This raises for an infinite value.
            self.whole = self.whole and bool((values == np.trunc(values)).all())
        known = values if present is None else values[present]
        if len(known):
            self.minimum = min(self.minimum, known.min().item())
            self.maximum = max(self.maximum, known.max().item())
        neighbours = np.ones(max(len(values) - 1, 0), bool) if present is None else present[1:] & present[:-1]
        if lengths is not None:
            ends = np.cumsum(lengths[lengths > 0])[:-1]
            neighbours[ends - 1] = False
            neighbours &= (values[1:] > 0) & (values[:-1] > 0)  # Padding says nothing about the order.
        self.rising += int(np.count_nonzero((values[1:] > values[:-1]) & neighbours))
        self.falling += int(np.count_nonzero((values[1:] < values[:-1]) & neighbours))
        return present


class _EntryCounts:
    """Counts how many rows have each entry of one dictionary of text."""

    def __init__(self, entries: pa.Array, feature: FeatureConfig) -> None:
        self.entries = entries
        self._keys, present, _ = real_ids(entries, feature)
        self._absent = np.zeros(0, np.int64) if present is None else np.flatnonzero(~present)
        self._counts = np.zeros(len(entries), np.int64)

    def add(self, array: pa.DictionaryArray) -> int:
        """Counts the rows, and returns how many of them have an ID."""
        counts = np.bincount(arrays.entry_indices(array), minlength=len(self.entries))[: len(self.entries)]
        counts[self._absent] = 0
        self._counts += counts
        return int(counts.sum())

    def tally(self) -> tuple[np.ndarray, np.ndarray]:
        if self._counts.all():
            return self._keys, self._counts
        used = np.flatnonzero(self._counts)
        return self._keys[used], self._counts[used]


def _as_floats(values: pa.Array) -> pa.Array:
    return pa.array(arrays.floats(values).astype(np.float64))
