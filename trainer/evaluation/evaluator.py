"""The metrics of a model on labelled rows: exact, or in bounded memory."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from jagline.batches.encode.counts import IdCounts
from jagline.batches.loading.windows import WindowReader
from jagline.trainer.engine import Engine
from jagline.trainer.evaluation.bounded import BoundedMetrics
from jagline.trainer.evaluation.calibrating import CalibrationRows
from jagline.trainer.evaluation.collecting import Collector
from jagline.trainer.evaluation.exact import ExactMetrics
from jagline.trainer.evaluation.retrieval import evaluate_retrieval
from jagline.trainer.evaluation.scoring import score_rows, total_counts
from jagline.trainer.tasks.metrics.registry import metric_specs


@dataclass
class Evaluation:
    metrics: dict[str, Any]
    counts: dict[str, IdCounts]
    scores: pa.Table | None  # on rank 0, if the metrics are exact: each row's number, labels and scores


def evaluate_rows(engine: Engine, reader: WindowReader, validation: bool = False) -> Evaluation:
    """On `validation` rows, a model with `train.calibrate` is first calibrated to them."""
    config, world, tasks = engine.config, engine.world, engine.dense.tasks
    counts: dict[str, IdCounts] = {}
    if config.events.enabled:
        return Evaluation(evaluate_retrieval(engine, reader, counts), total_counts(world, counts), None)
    specs = metric_specs(config, tasks)
    if config.data.weight and reader.plan.selection.source.find(config.data.weight) is None:
        specs = [[spec for spec in own if not spec.weighted] for own in specs]
    share = config.train.exact_metric_rows / max(reader.plan.rows, 1)
    metrics = ExactMetrics(tasks, specs, world) if share >= 1 else BoundedMetrics(tasks, specs, world, share)
    if validation and config.train.calibrate:
        _score_calibrated(engine, reader, metrics, counts)
    else:
        for batch, outputs in score_rows(engine, reader, counts):
            metrics.add(batch, outputs)
    results = metrics.finish()
    summary = results[0] | ({"tasks": dict(zip(tasks.names, results, strict=True))} if len(tasks) > 1 else {})
    return Evaluation(summary, total_counts(world, counts), metrics.scores)


def _score_calibrated(engine: Engine, reader: WindowReader, metrics: Collector, counts: dict[str, IdCounts]) -> None:
    calibration, sample = engine.dense.calibration, CalibrationRows(engine, reader.plan.rows)
    keeps_outputs = isinstance(metrics, ExactMetrics)
    calibration.set()
    for batch, outputs in score_rows(engine, reader, counts):
        sample.add(batch, outputs)
        if keeps_outputs:
            metrics.add(batch, outputs)
    fit = sample.fit()
    calibration.set(fit.scale, fit.shift)
    if keeps_outputs:
        metrics.adjust_outputs(calibration)
    else:
        for batch, outputs in score_rows(engine, reader, {}):
            metrics.add(batch, outputs)
    calibration.set(fit.scale, fit.served_shift)
