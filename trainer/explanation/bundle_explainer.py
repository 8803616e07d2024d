"""Explains the rows of a bundle that is in memory."""

import logging
from collections.abc import Callable

import pyarrow as pa
from torch import Tensor

from jagline.batches.encode.counts import IdCounts
from jagline.trainer.bundles.row_model import RowModel
from jagline.trainer.explanation.background import has_background
from jagline.trainer.explanation.explainer import Columns, Explainer, Explanation

log = logging.getLogger("jagline")

# A call of the model holds its lock, so this is the most that a prediction on another thread has to wait for.
_ROWS_PER_CALL = 1024


class BundleExplainer(Explainer):
    """An explainer for one loaded bundle. It keeps no reference to the model, which a server may replace."""

    def __init__(self, model: RowModel) -> None:
        super().__init__(model.encoder, [column.name for column in model.columns], model.side_tables)
        if not has_background(model.encoder.statistics):
            log.warning(
                "This model was stored without a background, so one is estimated from its encoders. The contributions "
                "add up all the same, but `base` may be far from the typical row's. Train again to store one."
            )

    def table_of(
        self,
        model: RowModel,
        columns: Columns,
        counts: dict[str, IdCounts] | None = None,
        before_call: Callable[[], None] | None = None,
    ) -> pa.Table:
        """Returns the explanations of the rows that `model.read` gave.

        `counts` gains the tallies of IDs, by column. `before_call` runs before each call of the model, and may raise
        an error to stop the work.
        """
        return self.table(self.explanation_of(model, columns, counts, before_call))

    def explanation_of(
        self,
        model: RowModel,
        columns: Columns,
        counts: dict[str, IdCounts] | None = None,
        before_call: Callable[[], None] | None = None,
    ) -> Explanation:
        """Returns what `table_of` does, as arrays."""

        def forward(rows: Columns) -> Tensor:
            if before_call:
                before_call()
            return model.block_outputs(model.encoder.encode(rows))

        # This refuses a bad value under its own row's number, which an error in a mixed row would not give.
        if not len(model.scores_of(model.outputs(columns, by_column=counts))):
            return self.joined([])
        parts = self.parts(model.with_side_columns(columns))
        return self.joined([self._explain_one_version(model, part, forward) for part in parts])

    def _explain_one_version(self, model: RowModel, rows: Columns, forward: Callable[[Columns], Tensor]) -> Explanation:
        """Starts again if the model takes a delta meanwhile, so that no row mixes the outputs of two models."""
        while True:
            version = model.id
            explanation = self.explain(rows, forward, min(model.chunk_rows, _ROWS_PER_CALL))
            if model.id == version:
                return explanation
