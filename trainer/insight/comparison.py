"""`jagline compare`: what differs between runs, and whether their metrics differ by more than chance."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from jagline.batches.sources.objects import is_table, materialised
from jagline.batches.sources.opening import Scoped, pins_for
from jagline.configs.common.errors import UserError
from jagline.configs.loading import config_values, flatten
from jagline.configs.yaml_text import dump_yaml
from jagline.trainer import text
from jagline.trainer.evaluation.paired import compared_by, difference
from jagline.trainer.evaluation.scored import Scored
from jagline.trainer.insight.record import SPLITS, RunRecord
from jagline.trainer.runs.inputs import Data
from jagline.trainer.storage.locations import shown
from jagline.trainer.tasks.base import Task
from jagline.trainer.tasks.metrics.base import Outcomes
from jagline.trainer.tasks.metrics.registry import MetricSpec
from jagline.trainer.tasks.metrics.registry import title as metric_title

_LISTED_KEYS = 40
_UNLISTED_METRICS = ("normalized_entropy", "positive_rate", "weighted_normalized_entropy", "weighted_positive_rate")


class _UnpairedError(Exception):
    """Says why two runs' scores cannot be set side by side."""


def compare(runs: Sequence[str | os.PathLike[str]], data: Data = None) -> dict[str, Any]:
    """Compares each later run with the first: on their stored scores, or on `data`, which all of them then score."""
    if len(runs) < 2:
        raise UserError("Name at least two runs to compare. The first is the baseline.")
    records = [RunRecord(run) for run in runs]
    results = [record.results() for record in records]
    scored_by_split: dict[str, Sequence[Scored | None]]
    if data is None:
        splits = [split for split in SPLITS if any(split in result for result in results)]
        scored_by_split = {split: [record.stored_scores(split) for record in records] for split in splits}
    else:
        new_scores = _score_with_each(runs, data)
        for result, scored in zip(results, new_scores, strict=True):
            result["data"] = {task.name: _metrics(task, scored.task(index)) for index, task in enumerate(scored.tasks)}
        scored_by_split = {"data": new_scores}

    differences = []
    for split, scores in scored_by_split.items():
        for number in range(1, len(runs)):
            for task in records[0].tasks.names:
                entry: dict[str, Any] = {"run": shown(runs[number]), "split": split, "task": task}
                try:
                    entry |= _difference(split, task, (records[0], records[number]), (scores[0], scores[number]))
                except _UnpairedError as reason:
                    entry |= {"paired": False, "reason": str(reason)}
                differences.append(entry)
    return {
        "runs": [_summary(run, record, result) for run, record, result in zip(runs, records, results, strict=True)],
        "config": _differing_settings(records),
        "differences": differences,
    }


def _score_with_each(runs: Sequence[str | os.PathLike[str]], data: Data) -> list[Scored]:
    same_rows = materialised(data) if is_table(data) else Scoped(data, pins_for([data], has_condition=False))
    # Each record is dropped once it has scored, so that only one model is in memory at a time.
    return [RunRecord(run).score(same_rows) for run in runs]


def _metrics(task: Task, rows: Outcomes) -> dict[str, Any]:
    return {"rows": len(rows.labels)} | {spec.key: spec.measure(task, rows) for spec in compared_by(task)}


def _summary(run: str | os.PathLike[str], record: RunRecord, metrics: dict[str, Any]) -> dict[str, Any]:
    return {
        "run": shown(run),
        "finished": record.metrics is not None,
        "steps": record.progress.step,
        "rows_per_second": record.metrics["train"]["rows_per_second"] if record.metrics else None,
        "metrics": metrics,
    }


def _differing_settings(records: Sequence[RunRecord]) -> dict[str, list[Any]]:
    """Returns each run's value for every config key on which the runs disagree."""
    configs = [flatten(config_values(record.config)) for record in records]
    keys = dict.fromkeys(key for config in configs for key in config)
    settings = {key: [config.get(key) for config in configs] for key in keys}
    return {key: values for key, values in settings.items() if any(value != values[0] for value in values)}


def _difference(
    split: str, task_name: str, records: tuple[RunRecord, RunRecord], scores: tuple[Scored | None, Scored | None]
) -> dict[str, Any]:
    """Returns the second run's metric less the first's, with its interval. Raises `_UnpairedError` if there is none."""
    for record, scored in zip(records, scores, strict=True):
        if scored is None:
            problem = "is not finished" if record.metrics is None else f"has no stored {SPLITS[split]} scores"
            raise _UnpairedError(f"{record.folder.path} {problem}")
    first, second = scores
    assert first is not None and second is not None
    first_index = first.tasks.names.index(task_name)
    if task_name in second.tasks.names:
        second_index = second.tasks.names.index(task_name)
    elif len(first.tasks) == len(second.tasks) == 1:
        second_index = 0  # A run's only task may have any name.
    else:
        raise _UnpairedError(f"that run has no task {task_name}")
    if split in SPLITS and _origin(records[0], split) != _origin(records[1], split):
        raise _UnpairedError("the rows come from different data")
    if not np.array_equal(first.rows, second.rows):
        raise _UnpairedError("the runs hold out different rows" if split in SPLITS else "the runs read different rows")
    if not np.array_equal(first.labels[:, first_index], second.labels[:, second_index], equal_nan=True):
        raise _UnpairedError("the labels differ")
    task = first.tasks[first_index]
    other_task = second.tasks[second_index]
    if (task.score_kind, task.classes) != (other_task.score_kind, other_task.classes):
        raise _UnpairedError("the tasks differ in their type or classes")
    before = first.task(first_index)
    change = difference(task, before, second.task(second_index))
    if change is None:
        raise _UnpairedError("there are fewer than two rows of a class")
    return {"paired": True, "rows": len(before.labels), "metric": compared_by(task)[0].key, **asdict(change)}


def _origin(record: RunRecord, split: str) -> str:
    """Returns the digest of the files that a split's row numbers count in."""
    digests = (record.metrics or {})["inputs"]
    return str(digests[split] or digests["train"])


def describe(result: Mapping[str, Any]) -> str:
    """Returns what `compare` gave as text: a table with a column per run, and then the intervals."""
    runs = result["runs"]
    names = _short_names([run["run"] for run in runs])
    several_tasks = len({task for run in runs for tasks in run["metrics"].values() for task in tasks}) > 1
    rows = [
        *_config_rows(result["config"]),
        [""],
        ["steps", *(f"{run['steps']:,}{'' if run['finished'] else ' (unfinished)'}" for run in runs)],
        ["rows/s", *(text.figure(run["rows_per_second"], ",.0f") for run in runs)],
        *_metric_rows(runs, several_tasks),
    ]
    table = text.table(["", *names], [row + [""] * (len(runs) + 1 - len(row)) for row in rows])
    return "\n".join([table, "", *_interval_lines(result, names, several_tasks), *_advice(result["differences"])])


def _short_names(paths: list[str]) -> list[str]:
    """Returns the names of the runs' folders, or the whole paths if two have the same name."""
    names = [Path(path.partition("?")[0] if "://" in path else path).resolve().name for path in paths]
    return names if len(set(names)) == len(names) else paths


def _config_rows(differing: Mapping[str, list[Any]]) -> list[list[str]]:
    """Lists the job's own keys first. Transforms that some run lacks, which come by the dozen, are only counted."""
    unshared_transforms = {
        key.removesuffix("type"): values
        for key, values in differing.items()
        if re.fullmatch(r"transforms\..*(?<!\.feature)\.type", key) and None in values
    }
    keys = [key for key in differing if not key.startswith(tuple(unshared_transforms))]
    keys.sort(key=lambda key: key.startswith(("features.", "embedding.tables.", "transforms.", "data.contract.")))
    rows = [[key, *map(_setting, differing[key])] for key in keys[:_LISTED_KEYS]]
    if unshared_transforms:
        counts = [sum(map(bool, types)) for types in zip(*unshared_transforms.values(), strict=True)]
        rows.append(["transforms that not all have", *map(str, counts)])
    if len(keys) > _LISTED_KEYS:
        rows.append([f"({len(keys) - _LISTED_KEYS} more keys: see --json)"])
    return rows or [["(the same config)"]]


def _setting(value: Any) -> str:
    spelled = "-" if value is None else dump_yaml([value], inline=True).strip()[1:-1]
    return spelled if len(spelled) <= 44 else f"{spelled[:16]}...{spelled[-25:]}"


def _title(split: str, task: str, several_tasks: bool) -> str:
    title = SPLITS.get(split, split)
    return f"{title} {task}" if several_tasks else title


def _metric_rows(runs: Sequence[Mapping[str, Any]], several_tasks: bool) -> list[list[str]]:
    rows = []
    measured = dict.fromkeys((split, task) for run in runs for split, tasks in run["metrics"].items() for task in tasks)
    for split, task in measured:
        by_run = [run["metrics"].get(split, {}).get(task, {}) for run in runs]
        keys = dict.fromkeys(key for metrics in by_run for key in metrics if key not in _UNLISTED_METRICS)
        for key in sorted(keys, key=lambda key: key == "rows"):
            values = [metrics.get(key) for metrics in by_run]
            if any(value is not None for value in values):
                figures = [text.figure(value, "," if key == "rows" else ".4f") for value in values]
                rows.append([f"{_title(split, task, several_tasks)} {metric_title(key)}", *figures])
    return rows


def _interval_lines(result: Mapping[str, Any], names: list[str], several_tasks: bool) -> list[str]:
    differences = result["differences"]
    if not differences:
        return []
    name_of = dict(zip((run["run"] for run in result["runs"]), names, strict=True))
    metrics = list(dict.fromkeys(metric_title(entry["metric"]) for entry in differences if entry["paired"]))
    lines = []
    for entry in differences:
        subject = f"{name_of[entry['run']]}, {_title(entry['split'], entry['task'], several_tasks)}"
        if not entry["paired"]:
            lines.append(f"{subject}: no interval, as {entry['reason']}")
            continue
        spec = MetricSpec.parse(entry["metric"])
        if len(metrics) > 1:
            subject += f" {spec.title}"
        interval = f"{entry['low']:+.4f} to {entry['high']:+.4f}"
        lines.append(f"{subject}: {entry['difference']:+.4f} ({interval}), {_verdict(spec, entry)}")
    method = " (DeLong)" if metrics == ["AUC"] else ""
    heading = f"{', '.join(metrics) or 'Difference'} against {names[0]}, with a paired 95% interval{method}:"
    return [text.one_line(heading), text.bullets(lines)]


def _verdict(spec: MetricSpec, entry: Mapping[str, Any]) -> str:
    worst, best = sorted(spec.kind.goodness(entry[end]) for end in ("low", "high"))
    if worst > 0:
        return "better"
    return "worse" if best < 0 else "within chance"


def _advice(differences: Sequence[Mapping[str, Any]]) -> list[str]:
    lines = []
    if any(entry["paired"] for entry in differences):
        lines.append("The intervals cover the choice of rows, not that of train.seed.")
    if not differences or any(not entry["paired"] and entry["split"] != "data" for entry in differences):
        lines.append("Pass --data P to score every run on the same rows.")
    return lines
