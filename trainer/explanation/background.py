"""The background: a few made-up rows that stand for the training rows, and that every row is explained against.

Each column holds evenly spaced quantiles of its training values, in an order of its own. So the background has each
column's distribution, and no user's row. IDs are held as their keys, and free text is left out. It is stored among
the encoder's statistics, which reach every checkpoint, bundle and publication.
"""

from contextlib import suppress
from dataclasses import replace
from statistics import NormalDist

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays
from jagline.batches.encode.ids import real_ids
from jagline.batches.encode.statistics import Statistics
from jagline.batches.encode.vocabulary import OOV_ROW
from jagline.batches.features.encoder import Encoder
from jagline.batches.features.registry import features_of, model_columns
from jagline.batches.features.sequence import DEFAULT_MAX_LENGTH
from jagline.batches.keys.hashing import salted
from jagline.batches.planning.splits import Selection
from jagline.configs.common.versions import check_format
from jagline.configs.data import FeatureConfig
from jagline.trainer.evaluation.sampling import sample_rows
from jagline.trainer.explanation.arranging import arranged
from jagline.trainer.explanation.columns import Form, as_lists, column_forms, in_form, parallel_lists

FORMAT = 1
ROWS = 32

# The names of the stored arrays in `Statistics.arrays`. All but the first hold one array per column.
_VERSION = "background_format"
_VALUES = "background_values"
_PRESENT = "background_present"
_LENGTHS = "background_lengths"

_SAMPLED_ROWS = 1 << 14
_READ_ROWS = 1 << 17
_SAMPLED_VECTORS = 1 << 10
# A value that fewer sampled rows share could be one person's, and is not stored.
_FEWEST_HOLDERS = 5
_MADE_UP_ID_SALT = 977


def with_background(encoder: Encoder, training_rows: Selection) -> Statistics:
    """Returns the encoder's statistics with a background for these rows, in place of any that they had."""
    spellings = {column: training_rows.source.require(column) for column in encoder.columns()}
    sample = sample_rows(training_rows, list(dict.fromkeys(spellings.values())), _SAMPLED_ROWS, _READ_ROWS)
    columns = {column: sample[spelling].combine_chunks() for column, spelling in spellings.items()}
    stored: dict[str, dict[str, np.ndarray]] = {_VALUES: {}, _PRESENT: {}, _LENGTHS: {}}
    stored[_VERSION] = {"": np.array([FORMAT])}
    for name, values in _Summary(encoder, columns).made_up_rows().items():
        if arrays.is_list(values.type):
            stored[_LENGTHS][name] = values.value_lengths().to_numpy()
            values = values.flatten()
        stored[_VALUES][name] = values.fill_null(0).to_numpy()
        stored[_PRESENT][name] = np.asarray(values.is_valid())
    return replace(encoder.statistics, arrays=encoder.statistics.arrays | stored)


def has_background(statistics: Statistics) -> bool:
    return _VERSION in statistics.arrays


def background_of(encoder: Encoder) -> dict[str, pa.Array]:
    """Returns the background's columns, each in its `Form`. A column that it lacks is missing in all of its rows."""
    stored = encoder.statistics.arrays
    if not has_background(encoder.statistics):
        return _estimated_background(encoder)
    check_format(int(stored[_VERSION][""][0]), FORMAT, "The model's background rows")
    columns = {}
    for name, values in stored.get(_VALUES, {}).items():
        columns[name] = pa.array(values, mask=~stored[_PRESENT][name])
        if name in stored.get(_LENGTHS, {}):
            columns[name] = as_lists(columns[name], stored[_LENGTHS][name])
    return columns


def shuffled_order(count: int, seed: int) -> np.ndarray:
    """Returns a permutation that is the same on every machine and with every release of NumPy."""
    return np.argsort(salted(np.arange(count), seed))


class _Summary:
    """Makes up the background's rows from a sample of the training rows."""

    def __init__(self, encoder: Encoder, sample: dict[str, pa.Array]) -> None:
        self._encoder = encoder
        self._config = encoder.config
        self._forms = column_forms(self._config)
        self._inputs = model_columns(self._config)
        self._features = features_of(self._config)
        self._sample = {}
        for name, values in sample.items():
            if self._forms[name] is not Form.AS_GIVEN and len(values):
                with suppress(arrays.BadValueError):  # Training reports a bad value, with its file and row.
                    self._sample[name] = in_form(values, self._forms[name], self._inputs[name].listed)
        self._shuffles = 0

    def made_up_rows(self) -> dict[str, pa.Array]:
        rows = {}
        for name, values in self._sample.items():
            if not self._inputs[name].listed:
                rows[name] = self._spread(name, values, ROWS)
        rows = arranged(rows, self._sample, {name for name in rows if self._forms[name] is Form.KEYS})
        for names in parallel_lists(self._config):
            if not all(name in self._sample for name in names):
                continue
            if names[0] in self._features and (length := self._features[names[0]].fixed_length):
                rows |= {name: self._vectors(name, length) for name in names}
            else:
                lengths = self._lengths(names)
                rows |= {name: self._lists(name, lengths, rows) for name in names}
        return rows

    def _spread(self, name: str, values: pa.Array, count: int) -> pa.Array:
        """Returns `count` values that are distributed as `values` are, nulls included, in an order of their own."""
        if not len(values):
            return pa.nulls(count, values.type)
        is_id = self._forms[name] is Form.KEYS
        known = self._real_keys(name, values) if is_id else values.drop_null().to_numpy()
        ranks = _quantile_ranks(len(values), count)
        ranks = ranks[ranks < len(known)]  # The nulls come last.
        picked = self._ids_at(name, known, ranks) if is_id else _numbers_at(known, ranks)
        spread = pa.array(picked)
        spread = pa.concat_arrays([spread, pa.nulls(count - len(spread), spread.type)])
        return spread.take(self._new_order(count))

    def _ids_at(self, name: str, keys: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """Returns the keys at these ranks by frequency, with a made-up key for each rare one that the model lacks."""
        distinct, counts = np.unique(keys, return_counts=True)
        by_frequency = np.argsort(-counts, kind="stable")
        chosen = by_frequency[np.searchsorted(np.cumsum(counts[by_frequency]), ranks, side="right")]
        picked = distinct[chosen]
        may_be_stored = (counts[chosen] >= _FEWEST_HOLDERS) | self._listed_by_model(name, picked)
        made_up = salted(np.arange(len(picked)), _MADE_UP_ID_SALT + self._shuffles) >> np.uint64(1)
        return np.where(may_be_stored, picked, made_up)

    def _listed_by_model(self, name: str, keys: np.ndarray) -> np.ndarray:
        """Returns which keys a bundle holds anyway: those of a vocabulary, and the row numbers of a bounded range."""
        table = self._encoder.layout.id_columns.get(name)
        if table is None:
            return np.zeros(len(keys), bool)
        if self._config.features[name].limit is not None or self._config.embedding.table(table).encoding == "identity":
            return np.ones(len(keys), bool)
        vocabulary = self._encoder.statistics.vocabularies.get(table)
        return np.zeros(len(keys), bool) if vocabulary is None else vocabulary.lookup(keys) != OOV_ROW

    def _real_keys(self, name: str, values: pa.Array) -> np.ndarray:
        keys, present, _ = real_ids(values, self._config.features.get(name, FeatureConfig()))
        return keys if present is None else keys[present]

    def _lengths(self, names: list[str]) -> np.ndarray:
        """Returns the lengths that parallel lists share. Padding does not count."""
        name = next((name for name in names if self._forms[name] is Form.KEYS), names[0])
        entries, lengths, _ = arrays.ListCutter(None).cut(self._sample[name])
        present = real_ids(entries, self._config.features.get(name, FeatureConfig()))[1]
        if present is not None:
            lengths = np.diff(arrays.offsets_of(present)[arrays.offsets_of(lengths)])
        limits = [sequence.max_length for sequence in self._config.sequences.values() if name in sequence.columns]
        longest = max(filter(None, limits), default=DEFAULT_MAX_LENGTH)
        quantiles = np.sort(lengths)[_quantile_ranks(len(lengths), ROWS)]
        return np.minimum(quantiles, longest)[self._new_order(ROWS)]

    def _lists(self, name: str, lengths: np.ndarray, rows: dict[str, pa.Array]) -> pa.Array:
        """Returns lists of these lengths, whose entries are drawn one by one. `rows` has the single values."""
        for sequence in self._config.sequences.values():
            if name == sequence.times and self._forms[name] is Form.SECONDS and self._config.data.time in rows:
                return self._event_times(name, lengths, rows[str(self._config.data.time)], sequence.newest == "first")
        entries = self._sample[name].flatten()
        if self._forms[name] is Form.KEYS:
            entries = pa.array(self._real_keys(name, entries))
        return as_lists(self._spread(name, entries.drop_null(), int(lengths.sum())), lengths)

    def _event_times(self, name: str, lengths: np.ndarray, row_times: pa.Array, newest_first: bool) -> pa.Array:
        """Returns times before `row_times`. It is the events' ages that are drawn, since the model sees those."""
        entries, sampled_lengths, _ = arrays.ListCutter(None).cut(self._sample[name])
        event_seconds = arrays.seconds(entries)[0]
        row_seconds = arrays.seconds(self._sample[str(self._config.data.time)])[0]
        sampled_ages = np.repeat(row_seconds, sampled_lengths) - event_seconds
        sampled_ages = sampled_ages[(event_seconds > 0) & (sampled_ages >= 0)]
        ages = self._spread(name, pa.array(sampled_ages), int(lengths.sum())).fill_null(0).to_numpy()
        owners = np.repeat(np.arange(ROWS), lengths)
        ages = ages[np.lexsort((ages if newest_first else -ages, owners))]
        return as_lists(pa.array(np.maximum(arrays.seconds(row_times)[0][owners] - ages, 0)), lengths)

    def _vectors(self, name: str, length: int) -> pa.Array:
        """Returns vectors in which each position has its own quantiles, in an order of its own."""
        entries, lengths, _ = arrays.ListCutter(length).cut(self._sample[name][:_SAMPLED_VECTORS])
        matrix = np.full((length, len(lengths)), np.nan)
        positions = arrays.ranges(np.zeros_like(lengths), lengths)
        matrix[positions, np.repeat(np.arange(len(lengths)), lengths)] = arrays.floats(entries)
        by_position = [self._spread(name, pa.array(values, from_pandas=True), ROWS) for values in matrix]
        by_row = np.arange(length * ROWS).reshape(length, ROWS).T.ravel()
        return as_lists(pa.concat_arrays(by_position).take(by_row), np.full(ROWS, length))

    def _new_order(self, count: int) -> np.ndarray:
        self._shuffles += 1
        return shuffled_order(count, self._shuffles)


def _quantile_ranks(values: int, count: int) -> np.ndarray:
    """Returns the middle rank of each of `count` equal parts of `values` sorted values."""
    return (2 * np.arange(count) + 1) * values // max(2 * count, 1)


def _numbers_at(numbers: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Returns the numbers at these ranks. One that few rows share gives way to the mean of its neighbours."""
    ordered = np.sort(numbers)
    picked = ordered[ranks]
    holders = np.searchsorted(ordered, picked, side="right") - np.searchsorted(ordered, picked, side="left")
    width = max(min(_FEWEST_HOLDERS, len(ordered)), 1)
    starts = np.clip(ranks - width // 2, 0, max(len(ordered) - width, 0))
    means = (ordered[starts[:, None] + np.arange(width)] / width).sum(1)
    return np.where(holders >= _FEWEST_HOLDERS, picked, means.astype(ordered.dtype))


def _estimated_background(encoder: Encoder) -> dict[str, pa.Array]:
    """Returns a background for a model that was stored without one, from what its encoders have fitted."""
    inputs = model_columns(encoder.config)
    columns = {}
    for seed, (name, form) in enumerate(sorted(column_forms(encoder.config).items())):
        if not inputs[name].listed and (values := _estimated_quantiles(encoder, name, form)) is not None:
            columns[name] = pa.array(values[shuffled_order(ROWS, seed)])
    return columns


def _estimated_quantiles(encoder: Encoder, name: str, form: Form) -> np.ndarray | None:
    statistics = encoder.statistics
    shares = (np.arange(ROWS) + 0.5) / ROWS
    if form is Form.KEYS:
        vocabulary = statistics.vocabularies.get(encoder.layout.id_columns.get(name, ""))
        if vocabulary is None or not len(vocabulary.keys):
            return None
        # A vocabulary lists its IDs by falling frequency, without their counts. Zipf's law stands in for those.
        reach = np.cumsum(1 / np.arange(1, len(vocabulary.keys) + 1))
        return vocabulary.keys[np.searchsorted(reach, shares * reach[-1])]
    moments = statistics.arrays.get("moments", {}).get(name)
    if form is Form.AS_GIVEN or moments is None or moments.size != 2:
        return None
    mean, deviation = moments.ravel()
    values = mean + deviation * np.array([NormalDist().inv_cdf(share) for share in shares])
    if form is Form.SECONDS:
        return values.astype(np.int64)
    return np.sign(values) * np.expm1(np.abs(values)) if encoder.config.features[name].scale == "log" else values
