"""Gathers everything that the report's template shows."""

import json
import logging
from dataclasses import dataclass, field
from typing import Any

from markupsafe import Markup

from jagline.configs.common.errors import UserError
from jagline.configs.loading import dump_config
from jagline.trainer.evaluation.bundle_scoring import BundleScorer
from jagline.trainer.evaluation.evaluator import Evaluation, evaluate
from jagline.trainer.evaluation.paired import compared_by
from jagline.trainer.evaluation.scored import Scored
from jagline.trainer.evaluation.verdicts import BASELINES
from jagline.trainer.insight import charts, health
from jagline.trainer.insight.dependence import dependences
from jagline.trainer.insight.explained_rows import ExplainedRow, explained_rows
from jagline.trainer.insight.importance import Importance, importances
from jagline.trainer.insight.pipeline import METRICS, candidates_sentence, tables
from jagline.trainer.insight.record import SPLITS, RunRecord
from jagline.trainer.insight.sample import GIVEN, Sample, sample_of_given_rows, sample_of_held_out_rows
from jagline.trainer.insight.slices import calibrated_pair, metrics_by_slice
from jagline.trainer.runs.folder import EXAMPLES
from jagline.trainer.runs.inputs import Data
from jagline.trainer.runtime.console import printable
from jagline.trainer.workloads.rows.workload import LabelledRows

log = logging.getLogger("jagline")

_TITLES = SPLITS | {GIVEN: "given"}
# What the calibration plot sets the mean score against, by the kind of score.
_ACTUAL = {"probability": "positive rate", "amount": "mean label", "classes": "accuracy"}


@dataclass
class _Subject:
    """The rows that the page is about: those that the caller gave, or else the run's held-out rows."""

    results: dict[str, dict[str, dict[str, Any]]]  # the metrics, by split and task
    scored: dict[str, Scored]  # by split
    sample: Sample | None = None
    given_name: str | None = None
    notes: list[str] = field(default_factory=list)


def report_content(record: RunRecord, data: Data = None) -> dict[str, Any]:
    """Returns the variables of `page.html`."""
    subject = _held_out_rows(record) if data is None else _given_rows(record, data)
    metrics = record.metrics or {}
    tasks = [_task_figures(record, subject, index) for index in range(len(record.tasks))]
    notes = [*_unfinished_note(record), *subject.notes]
    if subject.sample is not None:
        notes += _add_what_was_learned(tasks, subject.sample)
    trained = metrics.get("train", {})
    world_size = record.checkpoint.manifest["world_size"] or trained.get("world_size", 1)
    return {
        "name": record.folder.path.resolve().name,
        "config": record.config,
        "yaml": printable(dump_config(record.config)),
        "progress": record.progress,
        "trained": trained,
        "world_size": world_size,
        "notes": notes,
        "caveats": {SPLITS[split]: caveats for split, caveats in metrics.get("caveats", {}).items()},
        "tasks": tasks,
        "training_loss": _loss_of_all_tasks(record) if len(tasks) > 1 else None,
        "pipeline": _pipeline_content(record, metrics["pipeline"]) if metrics.get("pipeline") else None,
        "given_name": subject.given_name,
        "sample": subject.sample,
        "sample_name": None if subject.sample is None else _TITLES[subject.sample.split],
        "has_final_pass": "final_pass" in metrics,
        "tables": health.table_health(record) if record.checkpoint.rank_folders else [],
        "time": health.time_spent(trained.get("seconds", record.progress.seconds), world_size, trained.get("device")),
    }


def _unfinished_note(record: RunRecord) -> list[str]:
    if record.metrics is not None:
        return []
    return [
        f"The run is not finished: this is its checkpoint at step {record.progress.step:,}, without test metrics. "
        "Run its train command again to finish it."
    ]


def _held_out_rows(record: RunRecord) -> _Subject:
    stored_scores = {split: record.stored_scores(split) for split in SPLITS}
    subject = _Subject(record.results(), {split: scored for split, scored in stored_scores.items() if scored})
    if not isinstance(record.workload, LabelledRows):
        return subject
    try:
        subject.sample = sample_of_held_out_rows(record)
        subject.scored.setdefault(subject.sample.split, subject.sample.scored)
    except UserError as error:
        subject.notes.append(
            f"Slices and feature importance are missing. {error} To get them, pass labelled rows with --data P."
        )
    if not subject.scored:
        subject.notes.append("The ROC and calibration plots are missing too, as the run has no stored scores.")
    return subject


def _given_rows(record: RunRecord, data: Data) -> _Subject:
    """Measures all of `data`, as `jagline evaluate` does, and draws a sample of it if it is labelled rows."""
    stored = record.stored
    sample = None
    evaluation: Evaluation
    if isinstance(record.workload, LabelledRows):
        source = stored.open_rows(data, labelled=True)
        name = source.name
        if not source.rows:
            raise UserError(f"{name} has no rows to score.")
        evaluation = evaluate(BundleScorer(stored.row_model, source, labelled=True))
        sample = sample_of_given_rows(stored, source)
    else:
        with record.workload.file_scorer(stored, data) as (name, scorer):
            evaluation = evaluate(scorer)
    # The scores of very many rows are not kept, and then the plots show the sample's.
    scored = evaluation.scored or (None if sample is None else sample.scored)
    return _Subject({GIVEN: record.by_task(evaluation.metrics)}, {GIVEN: scored} if scored else {}, sample, name)


def _task_figures(record: RunRecord, subject: _Subject, index: int) -> dict[str, Any]:
    """Returns one task's metrics, baselines and plots."""
    task = record.tasks[index]
    first, second = compared_by(task)
    return {
        "name": task.name,
        "kind": task.score_kind,
        "first": first,
        "second": second,
        "results": {_TITLES[split]: by_task[task.name] for split, by_task in subject.results.items()},
        "stored_results": {SPLITS[split]: by_task[task.name] for split, by_task in record.results().items()},
        "baselines": _baselines(record, task.name),
        "plots": _learning_plots(record, index) | _score_plots(record, subject, index),
    }


def _baselines(record: RunRecord, task_name: str) -> dict[str, dict[str, Any]]:
    """Returns, by split, the model's metrics and then those of each baseline."""
    metrics = record.metrics or {}
    model_name = "pipeline" if metrics.get("pipeline") else record.config.model.name
    by_split = {}
    for split, baselines in metrics.get("baselines", {}).items():
        named = {BASELINES[key]: figures for key, figures in baselines.items()}
        by_split[SPLITS[split]] = {model_name: record.results()[split][task_name]} | named
    return by_split


def _learning_plots(record: RunRecord, index: int) -> dict[str, Markup]:
    task = record.tasks[index]
    metric = compared_by(task)[0]
    # The training loss is the sum over all tasks, which no single task's log loss compares with.
    training_loss = _training_curve(record) if len(record.tasks) == 1 else []
    losses = {"train": training_loss, "valid": _validation_curve(record, task.name, "logloss")}
    metric_curves = {"valid": _validation_curve(record, task.name, metric.key)}
    plots = {
        "Loss": charts.learning_curves(losses, "loss", _best_step(record)),
        f"Validation {metric.title}": charts.learning_curves(metric_curves, metric.title, _best_step(record)),
    }
    return {title: plot for title, plot in plots.items() if plot}


def _loss_of_all_tasks(record: RunRecord) -> Markup | None:
    return charts.learning_curves({"train": _training_curve(record)}, "loss", _best_step(record))


def _training_curve(record: RunRecord) -> charts.Curve:
    return [(point["step"], point["loss"]) for point in record.progress.history if "loss" in point]


def _validation_curve(record: RunRecord, task_name: str, key: str) -> charts.Curve:
    curve = []
    for point in record.progress.history:
        value = record.by_task(point["valid"])[task_name].get(key) if "valid" in point else None
        if value is not None:
            curve.append((point["step"], value))
    return curve


def _best_step(record: RunRecord) -> int | None:
    return int(record.progress.best["step"]) if record.progress.best else None


def _score_plots(record: RunRecord, subject: _Subject, index: int) -> dict[str, Markup]:
    task = record.tasks[index]
    if task.score_kind not in _ACTUAL:
        return {}
    pairs = {split: calibrated_pair(task, scored.task(index)) for split, scored in subject.scored.items()}
    plots = {
        "ROC": charts.roc(pairs) if compared_by(task)[0].name == "auc" else None,
        "Calibration": charts.calibration(pairs, _ACTUAL[task.score_kind]),
    }
    return {title: plot for title, plot in plots.items() if plot}


def _add_what_was_learned(tasks: list[dict[str, Any]], sample: Sample) -> list[str]:
    """Adds importance, dependence, slices and explained rows to each task. Returns notes on what is left out."""
    log.info("Scoring a sample of the %s rows, once per feature.", _TITLES[sample.split])
    measured = importances(sample)
    notes = []
    explained: list[list[ExplainedRow]]
    try:
        explained = explained_rows(sample)
    except UserError as error:
        explained = [[] for _ in tasks]
        notes.append(f"No rows are explained. {error}")
    for index, task in enumerate(tasks):
        entries = measured.by_task[index]
        task["importances"] = entries
        task["importance_rows"] = measured.rows
        task["dependence"] = _dependence_content(sample, index, entries)
        task["slices"] = metrics_by_slice(sample, index, [entry.name for entry in entries])
        task["explained"] = explained[index]
    return notes


def _dependence_content(sample: Sample, index: int, entries: list[Importance]) -> dict[str, Any]:
    """Returns a card for each important column. All cards share one scale, so that their effects can be compared."""
    result = dependences(sample, index, [entry.name for entry in entries if entry.lost.difference > 0])
    means = [mean for column in result.columns for mean in column.means.ravel()]
    means += [mean for column in result.columns for category in column.categories for mean in category.means]
    scale = charts.Range(min(means, default=0.0), max(means, default=1.0))
    in_percent = sample.model.tasks[index].score_kind != "amount"
    cards = []
    for column in result.columns:
        plot = None
        if len(column.amounts):
            plot = charts.dependence(column.amounts, column.means, column.is_time, scale, in_percent)
        cards.append({"column": column.column, "plot": plot, "categories": column.categories})
    return {"cards": cards, "scale": scale, "classes": result.classes, "rows": result.rows}


def _pipeline_content(record: RunRecord, pipeline: dict[str, Any]) -> dict[str, Any]:
    splits = {
        title: {"tables": tables(pipeline, split), "candidates": candidates_sentence(pipeline, split)}
        for split, title in SPLITS.items()
        if split in pipeline
    }
    path = record.folder.path / EXAMPLES
    return {"splits": splits, "metrics": METRICS, "examples": json.loads(path.read_bytes()) if path.is_file() else []}
