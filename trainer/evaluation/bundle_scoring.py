"""Scores the rows of a source with a bundle, in one process."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch

from jagline.batches.encode.arrays import BadValueError, floats
from jagline.batches.encode.counts import IdCounts, count_missing
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.features.encoder import NO_GROUP
from jagline.batches.features.rows import reading
from jagline.batches.planning.reading import located
from jagline.batches.sources.base import Source
from jagline.trainer.bundles.row_model import RowModel
from jagline.trainer.evaluation.scorer import ScoredBatch, Scorer
from jagline.trainer.runtime.single_process import alone

_CHUNK_ROWS = 4096


class BundleScorer(Scorer):
    """Scores a source chunk by chunk. Unless the rows are `labelled`, every label is NaN."""

    def __init__(self, model: RowModel, source: Source, labelled: bool) -> None:
        config = model.encoder.config
        super().__init__(config, model.tasks, alone(model.weights.device), source.rows)
        self._model = model
        self._source = source
        self._labels = [source.require(str(task.config.label)) for task in model.tasks] if labelled else []
        self._weight = source.find(config.data.weight) if labelled and config.data.weight else None
        self._group = source.find(config.data.group) if labelled and config.data.group else None
        self.has_weights = self._weight is not None
        self.has_groups = self._group is not None

    def batches(self, counts: dict[str, IdCounts]) -> Iterator[ScoredBatch]:
        source = self._source
        inputs = [source.find(column.name) for column in self._model.reader.all_columns]
        names = list(dict.fromkeys(filter(None, [*inputs, *self._labels, self._weight, self._group])))
        first_row = 0
        for group in source.row_groups:
            start = 0
            for chunk in source.read(group, names, _CHUNK_ROWS):
                try:
                    yield self._scored_chunk(chunk, first_row, counts)
                except BadValueError as error:
                    raise located(error, source, group, range(start, start + len(chunk))) from None
                start += len(chunk)
                first_row += len(chunk)

    def _scored_chunk(self, chunk: pa.RecordBatch, first_row: int, counts: dict[str, IdCounts]) -> ScoredBatch:
        columns = self._model.read(chunk)
        count_missing(counts, columns)
        outputs = self._model.outputs(columns, by_column=counts).cpu()
        self._model.scores_of(outputs)  # refuses a row that has no score
        labels = np.full((len(chunk), len(self.tasks)), np.nan)
        for index, column in enumerate(self._labels):
            with reading(column):
                labels[:, index] = self._model.encoder.labels[index].encode(chunk[column])
        with reading(self._weight):
            weights = floats(chunk[self._weight]) if self._weight else np.ones(len(chunk))
        with reading(self._group):
            keys, present = canonical_keys(chunk[self._group] if self._group else pa.nulls(len(chunk), pa.int64()))
        return ScoredBatch(
            outputs=outputs,
            labels=torch.from_numpy(labels),
            weights=torch.from_numpy(np.where(weights >= 0, weights, np.nan)),
            row_ids=torch.arange(first_row, first_row + len(chunk)),
            groups=torch.from_numpy(np.where(True if present is None else present, keys.view(np.int64), NO_GROUP)),
        )
