"""`jagline report`: one self-contained HTML page about a run."""

import json
import logging
import os
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pyarrow as pa

from jagline.batches.features.registry import feature_of
from jagline.batches.planning.splits import Selection
from jagline.configs.common.errors import UserError
from jagline.configs.common.store_path import Location
from jagline.configs.loading import dump_config
from jagline.trainer import text
from jagline.trainer.diagnosis.survey import Values
from jagline.trainer.evaluation.paired import compared_by
from jagline.trainer.evaluation.sampling import sample_rows
from jagline.trainer.evaluation.scored import Scored
from jagline.trainer.evaluation.verdicts import BASELINES
from jagline.trainer.insight import health
from jagline.trainer.insight.importance import Importance, rescore
from jagline.trainer.insight.pipeline import METRICS, candidates_sentence, tables
from jagline.trainer.insight.record import SPLITS, RunRecord, calibrated_pair
from jagline.trainer.insight.slices import slice_metrics, slices_of
from jagline.trainer.runs.files import write_file
from jagline.trainer.runs.folder import EXAMPLES
from jagline.trainer.runs.inputs import Data
from jagline.trainer.runtime.console import printable
from jagline.trainer.storage.locations import location
from jagline.trainer.tasks.metrics.registry import title as metric_title

log = logging.getLogger("jagline")

_SAMPLED_ROWS = 1 << 16
_READ_ROWS = 5_000_000
_SLICED_COLUMNS = 30
_ACTUAL = {"probability": "positive rate", "amount": "mean label", "classes": "accuracy"}


@dataclass
class _Sample:
    """Labelled rows, scored anew."""

    split: str  # or "data"
    rows: pa.Table
    scored: Scored
    importances: list[list[Importance]] = field(default_factory=list)  # by task
    importance_rows: int = 0


def write_report(run: str | os.PathLike[str], data: Data = None, out: str | os.PathLike[str] | None = None) -> Location:
    if missing := [name for name in ("matplotlib", "jinja2") if find_spec(name) is None]:
        raise UserError(
            f"A report needs {' and '.join(missing)} (the extra `report`). Run: pip install {' '.join(missing)}"
        )
    record = RunRecord(run)
    path = location(out or record.folder.path / "report.html")
    if path.is_dir() or (path.is_file() and path.suffix.lower() not in (".html", ".htm")):
        raise UserError(f"--out {path} exists and is not an HTML page, so it stays as it is. Name a .html file.")
    content = report_content(record, data)
    for note in content["notes"]:
        log.warning("%s", note)
    write_file(path, _render(content))
    return path


def report_content(record: RunRecord, data: Data = None) -> dict[str, Any]:
    from jagline.trainer.insight import charts

    progress = record.progress
    notes = []
    if record.metrics is None:
        notes.append(
            f"The run is not finished: this is its checkpoint at step {progress.step:,}, without test metrics. "
            "Run its train command again to finish it."
        )
    baselines = (record.metrics or {}).get("baselines", {})
    pipeline = (record.metrics or {}).get("pipeline")
    plotted = [task.name for task in record.tasks if task.score_kind in _ACTUAL]  # those with a score for each row
    try:
        sample = _sample(record, data) if plotted or data is not None else None
    except UserError as error:
        if data is not None:
            raise
        sample = None
        notes.append(
            f"Slices and feature importance are missing. {error} To get them, pass labelled rows with --data P."
        )
    scored = {name: found for name in SPLITS if (found := record.stored_scores(name)) is not None}
    if sample is not None:
        scored.setdefault(sample.split, sample.scored)
    if plotted and not scored:
        notes.append("The ROC and calibration plots are missing too, as the run has no stored scores.")

    best_step = progress.best["step"] if progress.best else None
    validations = [(point["step"], record.by_task(point["valid"])) for point in progress.history if "valid" in point]
    losses = [(point["step"], point["loss"]) for point in progress.history if "loss" in point]
    results = record.results()
    tasks = []
    for place, task in enumerate(record.tasks):
        name = task.name
        (first, second) = compared_by(task)
        curves = {
            key: [(step, found[name][key]) for step, found in validations if found[name].get(key) is not None]
            for key in ("logloss", first.key)
        }
        pairs = {split: calibrated_pair(task, found.task(place)) for split, found in scored.items()}
        # The training loss is the sum over all tasks, which no single task's log loss compares with.
        loss = {"train": losses if len(record.tasks) == 1 else [], "valid": curves["logloss"]}
        plots = {
            "Loss": charts.learning_curves(loss, "loss", best_step),
            f"Validation {first.title}": charts.learning_curves({"valid": curves[first.key]}, first.title, best_step),
            "ROC": charts.roc(pairs) if first.name == "auc" else None,
            "Calibration": charts.calibration(pairs, _ACTUAL[task.score_kind]) if name in plotted else None,
        }
        importances = sample.importances[place] if sample else []
        tasks.append(
            {
                "name": name,
                "results": {SPLITS[split]: found[name] for split, found in results.items()},
                "baselines": {
                    SPLITS[split]: {"pipeline" if pipeline else record.config.model.name: results[split][name]}
                    | {BASELINES[key]: figures for key, figures in own.items()}
                    for split, own in baselines.items()
                },
                "first": first,
                "second": second,
                "kind": task.score_kind,
                "plots": {title: plot for title, plot in plots.items() if plot},
                "importances": importances,
                "slices": _slices(record, sample, place) if sample else {},
            }
        )
    trained = (record.metrics or {}).get("train", {})
    world_size = record.checkpoint.manifest["world_size"] or trained.get("world_size", 1)
    return {
        "name": record.folder.path.resolve().name,
        "config": record.config,
        "yaml": printable(dump_config(record.config)),
        "progress": progress,
        "trained": trained,
        "world_size": world_size,
        "notes": notes,
        "caveats": {SPLITS[split]: found for split, found in (record.metrics or {}).get("caveats", {}).items()},
        "tasks": tasks,
        "training_loss": len(tasks) > 1 and charts.learning_curves({"train": losses}, "loss", best_step),
        "pipeline": _pipeline_content(record, pipeline) if pipeline else None,
        "sample": sample,
        "sample_name": sample and SPLITS.get(sample.split, "given"),
        "tables": health.table_health(record) if record.checkpoint.rank_folders else [],
        "time": health.time_spent(trained.get("seconds", progress.seconds), world_size, trained.get("device")),
    }


def _pipeline_content(record: RunRecord, pipeline: dict[str, Any]) -> dict[str, Any]:
    splits = {
        title: {"tables": tables(pipeline, split), "candidates": candidates_sentence(pipeline, split)}
        for split, title in SPLITS.items()
        if split in pipeline
    }
    path = record.folder.path / EXAMPLES
    return {"splits": splits, "metrics": METRICS, "examples": json.loads(path.read_bytes()) if path.is_file() else []}


def _sample(record: RunRecord, data: Data) -> _Sample:
    if data is None:
        record.use_chosen_model()
    name, selection = _held_out(record) if data is None else ("data", Selection.everything(record.open(data)))
    source = selection.source
    spellings = {column: source.require(column) for column in record.stored.encoder.columns(labelled=True)}
    found = sample_rows(selection, list(dict.fromkeys(spellings.values())), _SAMPLED_ROWS, _READ_ROWS)
    if not len(found):
        raise UserError(f"{source.name} has no rows to score.")
    rows = pa.table({column: found[spelling] for column, spelling in spellings.items()})
    log.info("Scoring a sample of %s, once per feature.", source.name)
    scored, importances, count = rescore(record, rows)
    return _Sample(name, rows[: len(scored.rows)], scored, importances, count)


def _held_out(record: RunRecord) -> tuple[str, Selection]:
    """Validation rows before test rows: whoever reads about slices and features will go on to tune."""
    problems = []
    for name in SPLITS:
        try:
            if selection := record.held_out(name):
                return name, selection
        except UserError as error:
            problems.append(error)
    raise problems[0] if problems else UserError("The run has no validation or test rows.")


def _slices(record: RunRecord, sample: _Sample, task: int) -> dict[str, list[dict[str, Any]]]:
    """By the most important features first."""
    config = record.config
    vocabularies = record.checkpoint.statistics.vocabularies
    columns = {f"{name} (sequence)": sequence.columns[0] for name, sequence in config.sequences.items()}
    found = {}
    for name in [entry.name for entry in sample.importances[task]]:
        column = columns.get(name, name)
        if column in config.features and (feature := feature_of(column, config.features[column])).fixed_length is None:
            values = Values.of(sample.rows[column], feature.config)
            slices = slices_of(values, feature.ordered, vocabularies.get(feature.table or column))
            if rows := slice_metrics(slices, sample.scored, task):
                found[name] = rows
        if len(found) == _SLICED_COLUMNS:
            break
    return found


def _render(content: dict[str, Any]) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {"percent": text.percent, "size": text.size, "figure": text.figure, "metric": metric_title}
    return environment.get_template("page.html").render(content)
