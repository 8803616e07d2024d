"""Raw rows to a `Block`, by a resolved config and the statistics of the training rows."""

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
    """Thread-safe, and a pure function of each row."""

    pools = True  # whether tables of single IDs and lists go through the pooled collection

    def __init__(self, config: RunConfig, statistics: Statistics) -> None:
        self.config = config = ResolvedConfig.of(config)
        self.statistics = statistics
        self.layout = layout_of(config, statistics.vocabulary_rows(), self.pools)
        self._id_type = np.int64 if any(table.dynamic for table in self.layout.tables.values()) else np.int32
        self._inputs = list(model_columns(config))
        self._sequences = sequences_of(config)
        fields = row_fields(config)
        # ID columns take their turns in the layout's order, which has the multi-hot ones last.
        self._features = sorted(fields, key=lambda pair: any(field.is_multi_hot for field in pair[1]))
        self.labels = [label_of(name, task) for name, task in config.tasks.items()]
        self._transforms = transforms_of(config, statistics)
        features = feature_configs(config)
        self._ids: dict[str, IdEncoder] = {}
        for column, table in self.layout.id_columns.items():
            options = config.embedding.table(table)
            oov_rate = options.unseen_rate if table in statistics.complete else 0.0
            self._ids[column] = IdEncoder(features[column], options, statistics.vocabularies.get(table), oov_rate)

    def columns(self, labelled: bool = False, training: bool = False) -> list[str]:
        """The columns that `encode` reads."""
        config = self.config
        names: list[str | None] = [*self._inputs]
        if labelled:
            names += [
                *(task.label for task in config.tasks.values()),
                config.data.weight if training else config.data.group,
            ]
        return list(dict.fromkeys(name for name in names if name is not None))

    def optional_columns(self, labelled: bool = False, training: bool = False) -> list[str]:
        """Those that `encode` also reads if they are there: rows to evaluate on need no weights."""
        return [self.config.data.weight] if labelled and not training and self.config.data.weight else []

    def watched_columns(self) -> list[str]:
        """Those whose missing values are counted when rows are scored."""
        return self.columns()

    def empty(self, labelled: bool = False, training: bool = False) -> Block:
        columns = {name: pa.nulls(0) for name in self.columns(labelled, training)}
        return self.encode(columns, np.zeros(0, np.int64), labelled, training)

    def encode(
        self, columns: Columns, row_ids: np.ndarray | None = None, labelled: bool = False, training: bool = False
    ) -> Block:
        """`columns` holds plain arrays under the config's names. `row_ids` number the rows within their source."""
        if row_ids is None:
            row_ids = np.arange(len(next(iter(columns.values()))))
        columns, dropped = self._past(columns)
        if self._transforms:
            columns = with_derived(columns, self._transforms, row_ids if training else None)
        rows = Rows(columns, row_ids, training, self.statistics, self._ids, self._id_type, {})
        fields: dict[str, Any] = {}
        dense = {}
        for feature, specs in self._features:
            with reading(feature.column):
                result = feature.encode(rows)
            fields.update(zip([spec.name for spec in specs], result.fields, strict=True))
            dense[feature.column] = result.dense
            _check_rows(specs, fields)
        layout = self.layout
        count = len(row_ids)
        encoded = {
            "one_hot": arrays.side_by_side([fields[field.name] for field in layout.one_hot], count, self._id_type),
            "dense": arrays.side_by_side(
                [part for column in layout.dense for part in dense[column]], count, np.float32
            ),
            "row_ids": row_ids,
        }
        if labelled:
            encoded |= self._targets(rows)
        multi_hot = [fields[field.name] for field in layout.multi_hot]
        sequences = [sequence.encode(rows) for sequence in self._sequences]
        for column, events in dropped.items():
            rows.counts.setdefault(column, IdCounts()).future = events
        return Block(encoded, multi_hot, sequences, rows.counts)

    def _past(self, columns: Columns) -> tuple[Columns, dict[str, int]]:
        """The columns without the events that are later than their rows, and how many those are by column of times."""
        found = dict(columns)
        dropped = dict[str, int]()
        for sequence in self.config.sequences.values():
            if sequence.times and sequence.future == "drop":
                changed, events = without_future(columns, sequence, str(self.config.data.time))
                found |= changed
                dropped |= {sequence.times: events} if events else {}
        return found, dropped

    def _targets(self, rows: Rows) -> dict[str, np.ndarray]:
        data = self.config.data
        labels = []
        for label in self.labels:
            with reading(label.config.label):
                labels.append(label.encode(rows[str(label.config.label)]))
        targets = {"labels": np.stack(labels, 1), "weights": np.ones(len(rows.row_ids), np.float32)}
        if data.weight is not None and data.weight in rows.columns:
            with reading(data.weight):
                weights = arrays.floats(rows[data.weight])
                if (bad := ~(weights >= 0)).any() and rows.training:
                    raise BadValueError("a sample weight must be 0 or more, and not missing.", int(bad.argmax()))
            targets["weights"] = np.where(bad, np.nan, weights).astype(np.float32)
        if not rows.training and data.group is not None:
            with reading(data.group):
                keys, present = canonical_keys(rows[data.group])
            groups = keys.view(np.int64)
            targets["groups"] = groups if present is None else np.where(present, groups, NO_GROUP)
        return targets


def _check_rows(specs: list[FieldSpec], fields: Mapping[str, np.ndarray | Ragged]) -> None:
    """A table would read a row that it lacks as its first one, without a word."""
    for spec in specs:
        given = fields[spec.name]
        rows = given.arrays["ids"] if isinstance(given, Ragged) else given
        if spec.rows and not MISSING <= rows.min(initial=0) <= rows.max(initial=0) < spec.rows:
            raise ValueError(f"The field {spec.name!r} has {spec.rows} rows, but its feature gave one outside them.")
