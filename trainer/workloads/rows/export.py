"""Writes the bundle of a model that scores rows, and checks its scores against the Engine's."""

import logging
from typing import TYPE_CHECKING, Any

from jagline.batches.features.encoder import Encoder
from jagline.batches.planning.samples import first_rows
from jagline.batches.planning.splits import Selection
from jagline.batches.side.joined import with_joins
from jagline.batches.sources.base import Source
from jagline.batches.sources.memory import MemorySource
from jagline.configs.common.errors import UserError
from jagline.trainer.bundles.bundle import Bundle, BundleWriter
from jagline.trainer.bundles.model import Loading
from jagline.trainer.bundles.row_model import RowModel
from jagline.trainer.bundles.writing import side_tables_of, write_inputs, write_weights
from jagline.trainer.evaluation.reading import scoring_reader
from jagline.trainer.runs.inputs import IN_MEMORY, open_rows, streams
from jagline.trainer.workloads.base import ExportOptions
from jagline.trainer.workloads.rows.samples import made_up_rows

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

    from jagline.trainer.workloads.stored import StoredRun

log = logging.getLogger("jagline")

_SAMPLE_ROWS = 2048
_SAMPLE_ROWS_WITH_SEQUENCES = 256


def write_checked(run: "StoredRun", writer: BundleWriter, options: ExportOptions) -> dict[str, Any]:
    """Writes the bundle's files, and returns how far its scores are from the Engine's on a sample of rows."""
    encoder = run.encoder
    config = encoder.config
    source = _training_rows(encoder) if options.data is None else open_rows(options.data, config)
    if source is not None and not source.row_groups:
        raise UserError(f"{source.name} has no rows to check the export on.")
    count = _SAMPLE_ROWS_WITH_SEQUENCES if config.sequences else _SAMPLE_ROWS
    made_up = source is None
    columns, used = write_inputs(writer, encoder, side_tables_of(config, source), source.schema if source else None)
    dynamic_ids = write_weights(writer, encoder, run.checkpoint, count)
    writer.seal()
    if source is None:
        source = with_joins(MemorySource(made_up_rows(encoder, columns, used, dynamic_ids, count)), used)
    raw = first_rows(source, [column.name for column in columns], count)
    expected = _engine_scores(run, first_rows(source, encoder.columns(), count))
    model = RowModel(Bundle(writer.folder.path), Loading(allow_custom_head=True))
    scores = model.score(model.read(raw))
    gap = model.tasks.largest_gap(scores, expected)
    result = {"made_up_rows": made_up, "rows": len(raw), "largest_gap": gap}
    if options.onnx and gap <= options.tolerance:
        from jagline.trainer.bundles import onnx_model

        result["onnx_largest_gap"] = onnx_model.write_checked(writer, model, raw, scores)
    return result


def _engine_scores(run: "StoredRun", joined_rows: "pa.Table") -> "np.ndarray":
    """Returns the run's scores through TorchRec and FBGEMM, for rows that already have their side tables' columns."""
    engine = run.engine(as_a_bundle=True)
    source = open_rows(joined_rows, run.config.replace(data=run.config.data.replace(joins=[])), every_row=True)
    reader = scoring_reader(Selection.everything(source), engine.encoder, engine.world, labelled=False)
    scorer = run.workload.engine_scorer(engine, reader)
    return scorer.tasks.scores(scorer.joined(scorer.batches({})).outputs)


def _training_rows(encoder: Encoder) -> Source | None:
    """Returns the first of the run's validation, test and training files that can still be opened."""
    data = encoder.config.data
    for location in (data.valid, data.test, None if streams(encoder.config) else data.train):
        if location and IN_MEMORY not in location:
            try:
                source = open_rows(location, encoder.config)
                for column in encoder.columns():
                    source.require(column)
            except UserError as error:
                log.info("Cannot check the export on the run's data. %s", error)
                continue
            if source.row_groups:
                return source
    return None
