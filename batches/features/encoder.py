"""Raw rows to a `Block`, by a resolved config and the statistics of the training rows."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays, numeric, times
from jagline.batches.encode.arrays import BadValueError, ListCutter
from jagline.batches.encode.block import Block, Ragged
from jagline.batches.encode.counts import IdCounts
from jagline.batches.encode.ids import MISSING, IdEncoder
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.encode.statistics import Statistics
from jagline.batches.encode.vocabulary import OOV_ROW
from jagline.batches.features.labels import encode_labels
from jagline.configs.common.hashing import uniform
from jagline.configs.layout import FieldSpec, Layout, SequenceSpec
from jagline.configs.run import RunConfig

Columns = Mapping[str, pa.Array]


@contextmanager
def _reading(column: str | None, lengths: np.ndarray | None = None) -> Iterator[None]:
    """Names the column in an error, and turns the place of a list's entry into its row."""
    try:
        yield
    except BadValueError as error:
        if error.column is None:
            error.column = column
            error.row = error.row if lengths is None else arrays.row_of_entry(error.row, lengths)
        raise


class Encoder:
    """Thread-safe, and a pure function of each row."""

    def __init__(self, config: RunConfig, statistics: Statistics) -> None:
        self.config, self.statistics = config, statistics
        self.layout = Layout.of(config, statistics.vocabulary_rows())
        self._id_type = np.int64 if any(table.dynamic for table in self.layout.tables.values()) else np.int32
        self._ids: dict[str, IdEncoder] = {}
        self._unseen_rates: dict[str, float] = {}
        for column, table in self.layout.id_columns.items():
            options = config.embedding.table(table)
            self._ids[column] = IdEncoder(config.features[column], options, statistics.vocabularies.get(table))
            if table in statistics.complete and options.unseen_rate:
                self._unseen_rates[column] = options.unseen_rate

    def columns(self, labelled: bool = False, training: bool = False) -> list[str]:
        """The columns that `encode` reads."""
        config = self.config
        names = [*config.features, *(feature.weights for feature in config.features.values())]
        for sequence in config.sequences.values():
            names += [sequence.times, config.data.time] if sequence.times else []
        if labelled:
            names += [
                *(task.label for task in config.tasks.values()),
                config.data.weight if training else config.data.group,
            ]
        return list(dict.fromkeys(name for name in names if name is not None))

    def empty(self, labelled: bool = False, training: bool = False) -> Block:
        columns = {name: pa.nulls(0) for name in self.columns(labelled, training)}
        return self.encode(columns, np.zeros(0, np.int64), labelled, training)

    def encode(
        self, columns: Columns, row_ids: np.ndarray | None = None, labelled: bool = False, training: bool = False
    ) -> Block:
        """`columns` holds plain arrays under the config's names. `row_ids` number the rows within their source."""
        if row_ids is None:
            row_ids = np.arange(len(next(iter(columns.values()))))
        work = _Work(self, columns, row_ids, training)
        encoded = {"one_hot": work.one_hot(), "dense": work.dense(), "row_ids": row_ids}
        if labelled:
            encoded |= work.targets()
        multi_hot = [work.bag(field) for field in self.layout.multi_hot]
        return Block(encoded, multi_hot, [work.sequence(sequence) for sequence in self.layout.sequences], work.counts)


class _Work:
    """The state of one call of `Encoder.encode`."""

    def __init__(self, encoder: Encoder, columns: Columns, row_ids: np.ndarray, training: bool) -> None:
        self.encoder, self.columns, self.row_ids, self.training = encoder, columns, row_ids, training
        self.config, self.layout, self.statistics = encoder.config, encoder.layout, encoder.statistics
        self.counts: dict[str, IdCounts] = {}
        self._floats: dict[str, np.ndarray] = {}
        self._calendars: dict[str, dict[str, np.ndarray]] = {}

    def one_hot(self) -> np.ndarray:
        matrix = np.empty((len(self.layout.one_hot), len(self.row_ids)), self.encoder._id_type)
        for place, field in enumerate(self.layout.one_hot):
            with _reading(field.column):
                if field.part == "id":
                    matrix[place] = self._ids(field.column, self.columns[field.column])
                elif field.part == "bucket":
                    matrix[place] = numeric.bucketed(self._number(field.column), self.statistics.edges[field.column])
                else:
                    matrix[place] = self._calendar(field.column)[field.part]
        return np.ascontiguousarray(matrix.T)

    def dense(self) -> np.ndarray:
        matrix = np.empty((len(self.row_ids), self.layout.dense_width), np.float32)
        start = 0
        for column, width in self.layout.dense.items():
            feature, moments = self.config.features[column], self.statistics.moments.get(column)
            with _reading(column):
                if feature.type == "vector":
                    values = numeric.vectors(self.columns[column], width)
                    matrix[:, start : start + width] = numeric.scaled(values, feature.scale, moments)
                else:
                    matrix[:, start] = numeric.scaled(self._number(column), feature.scale, moments)
                    if feature.flag_missing:
                        matrix[:, start + 1] = np.isnan(self._number(column))
            start += width
        return matrix

    def bag(self, field: FieldSpec) -> Ragged:
        feature, array = self.config.features[field.column], self.columns[field.column]
        cutter = ListCutter(feature.length)
        with _reading(field.column):
            if feature.multi and arrays.is_list(array.type):
                entries, kept, lengths = cutter.cut(array)
            else:  # a lone ID is a list of one
                entries, kept = array, np.ones(len(array), np.int64)
                lengths = kept * array.is_valid().to_numpy(zero_copy_only=False)
        with _reading(field.column, kept):
            ids = self._ids(field.column, entries, kept).astype(self.encoder._id_type, copy=False)
        stacks = self.encoder._ids[field.column].stacks
        offsets = arrays.offsets_of(kept)
        if not field.weighted:
            return Ragged(offsets * stacks, {"ids": ids})
        weights = np.ones(len(entries))
        if feature.weights is not None:
            with _reading(feature.weights):
                given, given_kept, given_lengths = cutter.cut(self.columns[feature.weights])
                _check_parallel(given_lengths, lengths, field.column)
            with _reading(feature.weights, given_kept):
                weights[arrays.ranges(offsets[:-1], given_kept)] = np.nan_to_num(arrays.floats(given), nan=0.0)
        if feature.pooling != "sum":
            present = np.maximum(np.diff(arrays.offsets_of(ids[::stacks] != MISSING)[offsets]), 1)
            weights /= np.repeat(present if feature.pooling == "mean" else np.sqrt(present * stacks), kept)
        return Ragged(offsets * stacks, {"ids": ids, "weights": np.repeat(weights.astype(np.float32), stacks)})

    def sequence(self, spec: SequenceSpec) -> Ragged:
        sequence = self.config.sequences[spec.name]
        cutter = ListCutter(spec.max_length, from_end=sequence.newest != "first")
        value_columns = [*spec.id_columns, *spec.number_columns]
        cuts = {}
        for column in [*value_columns, *([sequence.times] if sequence.times else [])]:
            with _reading(column):
                cuts[column] = cutter.cut(self.columns[column])
                if not sequence.ragged:
                    first = next(iter(cuts))
                    _check_parallel(cuts[column][2], cuts[first][2], first)
        lengths = np.maximum.reduce([cuts[column][1] for column in value_columns or cuts])
        offsets = arrays.offsets_of(lengths)

        def aligned(values: np.ndarray, kept: np.ndarray, filler: int) -> np.ndarray:
            if np.array_equal(kept, lengths):
                return values
            shared, result = np.minimum(kept, lengths), np.full(offsets[-1], filler, values.dtype)
            result[arrays.ranges(offsets[:-1], shared)] = values[arrays.ranges(arrays.offsets_of(kept)[:-1], shared)]
            return result

        ids = np.empty((len(spec.id_columns), offsets[-1]), self.encoder._id_type)
        numbers = np.empty((offsets[-1], len(spec.number_columns)), np.float32)
        for place, column in enumerate(value_columns):
            entries, kept, _ = cuts[column]
            with _reading(column, kept):
                if place < len(ids):
                    ids[place] = aligned(self._ids(column, entries, kept), kept, MISSING)
                else:
                    scale, moments = self.config.features[column].scale, self.statistics.moments.get(column)
                    numbers[:, place - len(ids)] = aligned(
                        numeric.scaled(arrays.floats(entries), scale, moments), kept, 0
                    )
        buckets = np.zeros(offsets[-1], np.uint8)
        if sequence.times:
            entries, kept, _ = cuts[sequence.times]
            buckets = aligned(self._time_buckets(sequence.times, entries, kept), kept, 0)
        return Ragged(offsets, {"ids": np.ascontiguousarray(ids.T), "numbers": numbers, "time_buckets": buckets})

    def targets(self) -> dict[str, np.ndarray]:
        data = self.config.data
        labels = np.empty((len(self.row_ids), len(self.config.tasks)), np.float32)
        for place, task in enumerate(self.config.tasks.values()):
            with _reading(task.label):
                labels[:, place] = encode_labels(self.columns[str(task.label)], task)
        targets = {"labels": labels, "weights": np.ones(len(labels), np.float32)}
        if self.training and data.weight is not None:
            with _reading(data.weight):
                weights = arrays.floats(self.columns[data.weight])
                if (bad := ~(weights >= 0)).any():
                    raise BadValueError("a sample weight must be 0 or more, and not missing.", int(bad.argmax()))
            targets["weights"] = weights.astype(np.float32)
        if not self.training and data.group is not None:
            with _reading(data.group):
                keys, present = canonical_keys(self.columns[data.group])
            # A row without a group is a group of its own, which group AUC passes over.
            targets["groups"] = (
                keys.view(np.int64)
                if present is None
                else np.where(present, keys.view(np.int64), -(2**62) - self.row_ids)
            )
        return targets

    def _ids(self, column: str, entries: pa.Array, lengths: np.ndarray | None = None) -> np.ndarray:
        rows = self.encoder._ids[column].encode(entries, self.counts.setdefault(column, IdCounts()))
        if self.training and (rate := self.encoder._unseen_rates.get(column)):
            chosen = uniform(self.row_ids, salt=100 + len(self.counts)) < rate
            rows[(chosen if lengths is None else np.repeat(chosen, lengths)) & (rows != MISSING)] = OOV_ROW
        return rows

    def _number(self, column: str) -> np.ndarray:
        if column not in self._floats:
            self._floats[column] = arrays.floats(self.columns[column])
        return self._floats[column]

    def _calendar(self, column: str) -> dict[str, np.ndarray]:
        if column not in self._calendars:
            seconds, present = arrays.seconds(self.columns[column])
            parts = times.calendar(seconds)
            self._calendars[column] = (
                parts
                if present is None
                else {part: np.where(present, values, MISSING) for part, values in parts.items()}
            )
        return self._calendars[column]

    def _time_buckets(self, column: str, entries: pa.Array, lengths: np.ndarray) -> np.ndarray:
        with _reading(self.config.data.time):
            now, known = arrays.seconds(self.columns[str(self.config.data.time)])
        with _reading(column, lengths):
            buckets = times.time_buckets(np.repeat(now, lengths), arrays.seconds(entries)[0])
        return buckets if known is None else buckets * np.repeat(known, lengths)


def _check_parallel(lengths: np.ndarray, expected: np.ndarray, other: str) -> None:
    if (differs := lengths != expected).any():
        row = int(differs.argmax())
        raise BadValueError(
            f"the list has {lengths[row]} entries, but {other!r} has {expected[row]}. Parallel lists must "
            f"agree in length.",
            row,
        )
