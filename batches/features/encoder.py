"""Encodes raw rows as a `Block`, using a resolved config and the statistics of the training rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays
from jagline.batches.encode.arrays import BadValueError
from jagline.batches.encode.block import Block, Ragged
from jagline.batches.encode.counts import IdCounts
from jagline.batches.encode.ids import MISSING, IdEncoder
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.encode.statistics import Statistics
from jagline.batches.features.base import Feature
from jagline.batches.features.future import without_future
from jagline.batches.features.labels.registry import label_of
from jagline.batches.features.layout import layout_of, row_fields
from jagline.batches.features.registry import feature_configs, model_columns, sequences_of
from jagline.batches.features.rows import Rows, reading
from jagline.batches.features.transforms.derived import transforms_of, with_derived
from jagline.configs.layout import FieldSpec
from jagline.configs.resolved import ResolvedConfig
from jagline.configs.run import RunConfig

Columns = Mapping[str, pa.Array]
NO_GROUP = np.iinfo(np.int64).min


class Encoder:
    """Runs a model's transforms, features, sequences and labels on raw rows.

    Threads may share an encoder, and a row's encoding depends on that row alone.
    """

    # Whether the tables of single IDs and of lists are looked up through the pooled collection.
    pools = True

    def __init__(self, config: RunConfig, statistics: Statistics) -> None:
        config = ResolvedConfig.of(config)
        self.config = config
        self.statistics = statistics
        self.layout = layout_of(config, statistics.vocabulary_rows(), self.pools)
        self._id_type = np.int64 if any(table.dynamic for table in self.layout.tables.values()) else np.int32
        self._inputs = list(model_columns(config))
        self._sequences = sequences_of(config)
        fields = row_fields(config)
        # Multi-hot features are encoded last, as in the layout. `Rows.table_rows` seeds its draws by this order.
        self._features = sorted(fields, key=_has_multi_hot_field)
        self.labels = [label_of(name, task) for name, task in config.tasks.items()]
        self._transforms = transforms_of(config, statistics)
        features = feature_configs(config)
        self._id_encoders: dict[str, IdEncoder] = {}
        for column, table in self.layout.id_columns.items():
            options = config.embedding.table(table)
            oov_rate = options.unseen_rate if table in statistics.complete else 0.0
            vocabulary = statistics.vocabularies.get(table)
            self._id_encoders[column] = IdEncoder(features[column], options, vocabulary, oov_rate)

    def columns(self, labelled: bool = False, training: bool = False) -> list[str]:
        """Returns the columns that `encode` needs."""
        config = self.config
        names: list[str | None] = [*self._inputs]
        if labelled:
            names += [
                *(task.label for task in config.tasks.values()),
                config.data.weight if training else config.data.group,
            ]
        return list(dict.fromkeys(name for name in names if name is not None))

    def optional_columns(self, labelled: bool = False, training: bool = False) -> list[str]:
        """Returns the columns that `encode` reads only if they are there. Rows to evaluate on need no weights."""
        weight = self.config.data.weight
        return [weight] if weight and labelled and not training else []

    def watched_columns(self) -> list[str]:
        """Returns the columns whose missing values are counted when rows are scored."""
        return self.columns()

    def empty(self, labelled: bool = False, training: bool = False) -> Block:
        """Returns a block with no rows."""
        columns = {name: pa.nulls(0) for name in self.columns(labelled, training)}
        return self.encode(columns, np.zeros(0, np.int64), labelled, training)

    def encode(
        self, columns: Columns, row_ids: np.ndarray | None = None, labelled: bool = False, training: bool = False
    ) -> Block:
        """Encodes rows.

        Args:
            columns: Plain Arrow arrays, under the names that the config uses.
            row_ids: Each row's number within its source. By default the rows are numbered from 0.
            labelled: Whether to encode labels and weights too and, outside training, groups.
            training: Whether the rows are trained on.
        """
        if row_ids is None:
            row_ids = np.arange(len(next(iter(columns.values()))))
        columns, dropped_events = self._drop_future_events(columns)
        if self._transforms:
            columns = with_derived(columns, self._transforms, row_ids if training else None)
        rows = Rows(columns, row_ids, training, self.statistics, self._id_encoders, self._id_type, counts={})
        fields: dict[str, Any] = {}
        dense = {}
        for feature, specs in self._features:
            with reading(feature.column):
                result = feature.encode(rows)
            fields.update(zip([spec.name for spec in specs], result.fields, strict=True))
            dense[feature.column] = result.dense
            _check_table_rows(specs, fields)
        one_hot_parts = [fields[field.name] for field in self.layout.one_hot]
        dense_parts = [part for column in self.layout.dense for part in dense[column]]
        encoded = {
            "one_hot": arrays.side_by_side(one_hot_parts, len(row_ids), self._id_type),
            "dense": arrays.side_by_side(dense_parts, len(row_ids), np.float32),
            "row_ids": row_ids,
        }
        if labelled:
            encoded |= self._encode_targets(rows)
        multi_hot = [fields[field.name] for field in self.layout.multi_hot]
        sequences = [sequence.encode(rows) for sequence in self._sequences]
        for column, count in dropped_events.items():
            rows.counts.setdefault(column, IdCounts()).future = count
        return Block(encoded, multi_hot, sequences, rows.counts)

    def _drop_future_events(self, columns: Columns) -> tuple[Columns, dict[str, int]]:
        """Returns the columns without events that are later than their row, and their count by column of times."""
        past_columns = dict(columns)
        dropped_events: dict[str, int] = {}
        for sequence in self.config.sequences.values():
            if sequence.times and sequence.future == "drop":
                changed_columns, count = without_future(columns, sequence, str(self.config.data.time))
                past_columns |= changed_columns
                if count:
                    dropped_events[sequence.times] = count
        return past_columns, dropped_events

    def _encode_targets(self, rows: Rows) -> dict[str, np.ndarray]:
        """Returns the rows' labels and weights and, outside training, their groups."""
        data = self.config.data
        labels = []
        for label in self.labels:
            with reading(label.config.label):
                labels.append(label.encode(rows[str(label.config.label)]))
        targets = {"labels": np.stack(labels, 1), "weights": np.ones(len(rows.row_ids), np.float32)}
        if data.weight is not None and data.weight in rows.columns:
            with reading(data.weight):
                weights = arrays.floats(rows[data.weight])
                invalid = ~(weights >= 0)  # negative, or NaN
                if rows.training and invalid.any():
                    raise BadValueError("a sample weight must be 0 or more, and not missing.", int(invalid.argmax()))
            targets["weights"] = np.where(invalid, np.nan, weights).astype(np.float32)
        if not rows.training and data.group is not None:
            with reading(data.group):
                keys, present = canonical_keys(rows[data.group])
            groups = keys.view(np.int64)
            targets["groups"] = groups if present is None else np.where(present, groups, NO_GROUP)
        return targets


def _has_multi_hot_field(feature_fields: tuple[Feature, list[FieldSpec]]) -> bool:
    _, fields = feature_fields
    return any(field.is_multi_hot for field in fields)


def _check_table_rows(specs: list[FieldSpec], fields: Mapping[str, np.ndarray | Ragged]) -> None:
    """Checks that each field stays within its table, which would silently read its first row instead."""
    for spec in specs:
        encoded = fields[spec.name]
        rows = encoded.arrays["ids"] if isinstance(encoded, Ragged) else encoded
        if spec.rows and not MISSING <= rows.min(initial=0) <= rows.max(initial=0) < spec.rows:
            raise ValueError(f"The field {spec.name!r} has {spec.rows} rows, but its feature gave one outside them.")
