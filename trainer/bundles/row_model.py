"""A loaded bundle that scores rows."""

from functools import partial
from typing import Any

import numpy as np
import torch

from jagline.batches.encode.arrays import BadValueError
from jagline.batches.encode.block import Block
from jagline.batches.encode.counts import IdCounts, add_counts
from jagline.configs.common.errors import UserError
from jagline.trainer.bundles.bundle import Bundle
from jagline.trainer.bundles.columns import Columns, joined
from jagline.trainer.bundles.model import LoadedModel, Loading
from jagline.trainer.bundles.onnx_inputs import graph_inputs
from jagline.trainer.bundles.weights import Weights
from jagline.trainer.network.embedder import DenseModel, scoring_rows


class RowModel(LoadedModel):
    weights: Weights[DenseModel]

    def __init__(self, bundle: Bundle, loading: Loading) -> None:
        super().__init__(bundle, loading)
        config = self.encoder.config
        layout = self.encoder.layout
        self.weights = Weights(bundle, layout, partial(DenseModel, layout, config=config), loading.device)
        self._encoded_columns = self.encoder.columns()
        self.chunk_rows = max(scoring_rows(layout), config.train.batch_size if config.sequences else 0)

    def read(self, data: Any) -> Columns:
        """Returns the model's `columns` as plain arrays, from an Arrow table, a DataFrame or a list of dicts."""
        return self.reader.read(data)

    def score(self, columns: Columns, counts: dict[str, IdCounts] | None = None) -> np.ndarray:
        """Returns a [rows, scores] array for the columns that `read` gave. IDs are tallied in `counts`, by table."""
        return self.scores_of(self.outputs(columns, counts))

    def scores_of(self, outputs: torch.Tensor) -> np.ndarray:
        """Applies the tasks' link functions to `outputs`, and refuses a result that is not a number."""
        scores = self.tasks.scores(outputs)
        if np.isnan(scores.sum()):
            raise UserError(f"Row {np.isnan(scores).any(1).argmax()} has no score: a number in it is far too large.")
        return scores

    def outputs(
        self, columns: Columns, counts: dict[str, IdCounts] | None = None, by_column: dict[str, IdCounts] | None = None
    ) -> torch.Tensor:
        """Returns the calibrated outputs on the model's device, before the link function.

        IDs are tallied in `counts` by table, and in `by_column` by column.
        """
        rows = len(next(iter(columns.values())))
        chunk_rows = self.chunk_rows
        parts = []
        with self._lock:
            for start in range(0, rows, chunk_rows):
                chunk = (
                    columns
                    if rows <= chunk_rows
                    else {name: array.slice(start, chunk_rows) for name, array in columns.items()}
                )
                try:
                    block = self.encode(chunk)
                except BadValueError as error:
                    error.row = None if error.row is None else error.row + start
                    raise
                parts.append(self.block_outputs(block, counts))
                if by_column is not None:
                    add_counts(by_column, block.counts)
        if not parts:
            return torch.zeros(0, self.tasks.width)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def block_outputs(self, block: Block, counts: dict[str, IdCounts] | None = None) -> torch.Tensor:
        """Returns `outputs` for rows that are encoded already."""
        with self._lock, torch.no_grad():
            head_inputs, _ = self.weights.embed(block, counts)
            logits = self.weights.dense.head(head_inputs)
            return self.weights.dense.calibration(logits.reshape(len(block), -1))

    def with_side_columns(self, columns: Columns) -> Columns:
        """Returns the columns that the encoder reads, which include those of the side tables."""
        if not self.side_tables:
            return columns
        return joined(columns, self.side_tables, self._encoded_columns, self.contract)

    def encode(self, columns: Columns) -> Block:
        """Joins on the side tables, and encodes the rows."""
        return self.encoder.encode(self.with_side_columns(columns))

    def onnx_inputs(self, data: Any) -> dict[str, np.ndarray]:
        """Returns the inputs of the bundle's `model.onnx` for these rows, by name."""
        return graph_inputs(self.encoder.layout, self.weights.tables, self.encode(self.read(data)))
