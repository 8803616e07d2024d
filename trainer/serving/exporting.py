"""From a run to a bundle, which is checked against the trained model before it appears."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jagline.batches.events.encoder import encoder_of
from jagline.batches.features.encoder import Encoder
from jagline.batches.side.joined import with_joins
from jagline.batches.sources.base import Source
from jagline.batches.sources.memory import MemorySource
from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.loading import Overrides
from jagline.trainer.bundles.bundle import DENSE, ENCODERS, MODEL, Bundle, BundleWriter, check_writable
from jagline.trainer.bundles.writing import side_tables_of, write_inputs, write_weights
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.inputs import IN_MEMORY, Data, PathLike, open_rows, streams
from jagline.trainer.runs.resume import scoring_config
from jagline.trainer.runs.sealed_folder import appearing
from jagline.trainer.runtime.console import configure_logging
from jagline.trainer.serving.scoring.predictor import Predictor
from jagline.trainer.serving.scoring.recommender import Recommender
from jagline.trainer.workloads.next_item.export import check_retrieval
from jagline.trainer.workloads.rows.samples import leading_rows, made_up_rows
from jagline.trainer.workloads.stored import StoredRun

log = logging.getLogger("jagline")

# The largest gap that an export accepts: in probability, or as a share of a regression's unit.
TOLERANCES = {"fp32": 1e-5, "fp16": 5e-3, "int8": 5e-2}
_SAMPLE_ROWS, _SAMPLE_ROWS_WITH_SEQUENCES = 2048, 256
_PARTS = {"table-": "tables", "side-": "side_tables", ENCODERS: "encoders", DENSE: "head", "model.onnx": "onnx"}


def export(
    run: PathLike,
    out: PathLike,
    dtype: str = "fp32",
    *,
    data: Data = None,
    onnx: bool = False,
    tolerance: float | None = None,
    overrides: Overrides = (),
) -> dict[str, Any]:
    """Writes the run's best model to the folder `out`. Returns the result of the check, and the sizes in bytes."""
    configure_logging()
    if dtype not in TOLERANCES:
        raise UserError(f"Tables cannot be stored as {dtype!r}. {suggestion(dtype, TOLERANCES)}")
    tolerance, path = TOLERANCES[dtype] if tolerance is None else tolerance, Path(out).resolve()
    replaced = check_writable(path, MODEL, "--out")
    if onnx:
        from jagline.trainer.bundles import onnx_model

        onnx_model.require_packages()
    folder = RunFolder(run)
    checkpoint = folder.best()
    config = scoring_config(checkpoint.config, overrides)
    folder.check_head_is_outside(config)
    encoder = encoder_of(config, checkpoint.statistics)
    if config.events.enabled and (onnx or data is not None):
        raise UserError(f"{'--onnx' if onnx else '--data'} is for models that score rows, and {run} retrieves items.")
    stored = StoredRun(run, _as_a_bundle_runs(overrides), checkpoint)
    with appearing(path, replaced) as temporary:
        writer = BundleWriter(temporary, kind=MODEL, step=checkpoint.progress.step, dtype=dtype)
        if config.events.enabled:
            result = _write_retrieval(writer, encoder, stored)
        else:
            result = _write_scoring(writer, encoder, stored, data, onnx, tolerance)
        if not (gap := result["largest_gap"]) <= tolerance:
            raise UserError(
                f"The {dtype} bundle's scores differ from the run's by up to {gap:.2g}, beyond the tolerance of "
                f"{tolerance:g}, so nothing was written. Choose a finer --dtype, or raise --tolerance."
            )
        writer.seal()
        sizes = dict.fromkeys(_PARTS.values(), 0)
        for name in temporary.checksums:
            part = next((part for start, part in _PARTS.items() if name.startswith(start)), "index")
            sizes[part] = sizes.get(part, 0) + os.path.getsize(temporary.path / name)
        return {"dtype": dtype, "step": checkpoint.progress.step, **result, "tolerance": tolerance, "bytes": sizes}


def _write_scoring(
    writer: BundleWriter, encoder: Encoder, stored: StoredRun, data: Data, onnx: bool, tolerance: float
) -> dict[str, Any]:
    config = encoder.config
    source = _training_rows(encoder) if data is None else open_rows(data, config)
    if source is not None and not source.row_groups:
        raise UserError(f"{source.name} has no rows to check the export on.")
    rows, made_up = _SAMPLE_ROWS_WITH_SEQUENCES if config.sequences else _SAMPLE_ROWS, source is None
    columns, used = write_inputs(writer, encoder, side_tables_of(config, source), source.schema if source else None)
    dynamic_ids = write_weights(writer, encoder, stored.latest, rows)
    writer.seal()
    if source is None:
        source = with_joins(MemorySource(made_up_rows(encoder, columns, used, dynamic_ids, rows)), used)
    raw = leading_rows(source, [column.name for column in columns], rows)
    joined_rows = stored.open(leading_rows(source, encoder.columns(), rows), labelled=False)
    if (expected := stored.load().scores(joined_rows)) is None:
        raise UserError("Export runs in one process. Start it without torchrun.")
    predictor = Predictor(Bundle(writer.folder.path), allow_custom_head=True)
    scores = predictor.score(predictor.read(raw))
    gap = predictor.dense.tasks.largest_gap(scores, expected)
    result = {"made_up_rows": made_up, "rows": len(raw), "largest_gap": gap}
    if onnx and gap <= tolerance:
        from jagline.trainer.bundles import onnx_model

        result["onnx_largest_gap"] = onnx_model.write_checked(writer, predictor, raw, scores)
    return result


def _write_retrieval(writer: BundleWriter, encoder: Encoder, stored: StoredRun) -> dict[str, Any]:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError("Export runs in one process. Start it without torchrun.")
    write_inputs(writer, encoder, [], None)
    write_weights(writer, encoder, stored.latest)
    writer.seal()
    return check_retrieval(writer, Recommender(Bundle(writer.folder.path), allow_custom_head=True), stored)


def _training_rows(encoder: Encoder) -> Source | None:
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


def _as_a_bundle_runs(overrides: Overrides) -> Overrides:
    """The run scores through TorchRec and FBGEMM, but in float32, and on rows that are joined already."""
    if isinstance(overrides, Mapping):
        return {**overrides, "data.joins": [], "train.precision": "fp32"}
    return [*overrides, "data.joins=[]", "train.precision=fp32"]
