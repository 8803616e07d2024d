"""The metrics of any scorer: exact, or in bounded memory."""

from dataclasses import dataclass
from typing import Any

from jagline.batches.encode.counts import IdCounts
from jagline.trainer.evaluation.bounded import BoundedMetrics
from jagline.trainer.evaluation.calibrating import CalibrationRows
from jagline.trainer.evaluation.collecting import Collector
from jagline.trainer.evaluation.exact import ExactMetrics
from jagline.trainer.evaluation.scored import Scored
from jagline.trainer.evaluation.scorer import Scorer, total_counts
from jagline.trainer.network.calibration import Calibration
from jagline.trainer.tasks.metrics.registry import MetricSpec, metric_specs

# In a group that a split has cut to a row or two, any model ranks the best row near the top.
_OF_WHOLE_GROUPS = ("ndcg", "recall", "mrr")


@dataclass
class Evaluation:
    metrics: dict[str, Any]
    counts: dict[str, IdCounts]
    scored: Scored | None  # on rank 0, if the metrics are exact


def evaluate(scorer: Scorer, validation: bool = False) -> Evaluation:
    """Returns the metrics of the scorer's examples. With `train.calibrate`, `validation` rows first calibrate it."""
    train = scorer.config.train
    tasks = scorer.tasks
    counts: dict[str, IdCounts] = {}
    share = train.exact_metric_rows / max(scorer.examples, 1)
    specs = _measurable_specs(scorer)
    collector = ExactMetrics(scorer, specs) if share >= 1 else BoundedMetrics(scorer, specs, share)
    if validation and train.calibrate and scorer.calibration is not None:
        _score_calibrated(scorer, scorer.calibration, collector, counts)
    else:
        for batch in scorer.batches(counts):
            collector.add(batch)
    results = collector.finish()
    if scorer.cuts_groups:
        for figures, task_specs in zip(results, specs, strict=True):
            figures |= {spec.key: None for spec in task_specs if spec.name in _OF_WHOLE_GROUPS}
    summary: dict[str, Any] = dict(results[0])
    if len(tasks) > 1:
        summary["tasks"] = dict(zip(tasks.names, results, strict=True))
    return Evaluation(summary, total_counts(scorer.world, counts), collector.scored)


def recentre(scorer: Scorer) -> None:
    """Fits the calibration's shift anew to rows that the model has just trained on.

    The old shift made up for a label rate that the model has now learned. Such rows cannot show the right scale.
    """
    if (calibration := scorer.calibration) is None:
        return
    scale = calibration.scale.tolist()
    calibration.set(scale)
    sample = CalibrationRows(scorer)
    for batch in scorer.batches({}):
        sample.add(batch)
    calibration.set(scale, sample.fit(calibration.sampling_shift, scales=False).served_shift)


def _measurable_specs(scorer: Scorer) -> list[list[MetricSpec]]:
    """Returns each task's metrics, without those that need weights or groups that the examples lack."""

    def is_measurable(spec: MetricSpec) -> bool:
        return (scorer.has_weights or not spec.weighted) and (scorer.has_groups or not spec.kind.needs_groups)

    return [list(filter(is_measurable, specs)) for specs in metric_specs(scorer.config, scorer.tasks)]


def _score_calibrated(
    scorer: Scorer, calibration: Calibration, collector: Collector, counts: dict[str, IdCounts]
) -> None:
    """Fits the calibration, and gives `collector` the calibrated outputs. Bounded metrics need a second pass."""
    sample = CalibrationRows(scorer)
    keeps_outputs = isinstance(collector, ExactMetrics)
    calibration.set()
    for batch in scorer.batches(counts):
        sample.add(batch)
        if keeps_outputs:
            collector.add(batch)
    fit = sample.fit(calibration.sampling_shift)
    calibration.set(fit.scale, fit.shift)
    if keeps_outputs:
        collector.adjust_outputs(calibration)
    else:
        for batch in scorer.batches({}):
            collector.add(batch)
    calibration.set(fit.scale, fit.served_shift)
