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


def compare(runs: Sequence[str | os.PathLike[str]], data: Data = None) -> dict[str, Any]:
    """Each later run against the first: on their stored scores, or on `data`, which all of them then score."""
    if len(runs) < 2:
        raise UserError("Name at least two runs to compare. The first is the baseline.")
    records = [RunRecord(run) for run in runs]
    results = [record.results() for record in records]
    scored: dict[str, Sequence[Scored | None]]
    if data is None:
        splits = [name for name in SPLITS if any(name in result for result in results)]
        scored = {name: [record.stored_scores(name) for record in records] for name in splits}
    else:
        data = materialised(data) if is_table(data) else Scoped(data, pins_for([data], has_condition=False))
        # Records of their own, so that only one model is in memory at a time.
        fresh = [RunRecord(run).score(data) for run in runs]
        for record, result, found in zip(records, results, fresh, strict=True):
            result["data"] = {task.name: _metrics(task, found.task(place)) for place, task in enumerate(record.tasks)}
        scored = {"data": fresh}
    configs = [flatten(config_values(record.config)) for record in records]
    settings = {key: [config.get(key) for config in configs] for config in configs for key in config}
    return {
        "runs": [
            {
                "run": shown(run),
                "finished": record.metrics is not None,
                "steps": record.progress.step,
                "rows_per_second": record.metrics and record.metrics["train"]["rows_per_second"],
                "metrics": result,
            }
            for run, record, result in zip(runs, records, results, strict=True)
        ],
        "config": {key: values for key, values in settings.items() if any(value != values[0] for value in values)},
        "differences": [
            {"run": shown(runs[number]), "split": name, "task": task}
            | _difference(name, task, (records[0], records[number]), (found[0], found[number]))
            for name, found in scored.items()
            for number in range(1, len(runs))
            for task in records[0].tasks.names
        ],
    }


def _metrics(task: Task, rows: Outcomes) -> dict[str, Any]:
    return {"rows": len(rows.labels)} | {spec.key: spec.measure(task, rows) for spec in compared_by(task)}


def _difference(
    name: str, task: str, records: tuple[RunRecord, RunRecord], scored: tuple[Scored | None, Scored | None]
) -> dict[str, Any]:
    def unpaired(reason: str) -> dict[str, Any]:
        return {"paired": False, "reason": reason}

    for record, found in zip(records, scored, strict=True):
        if found is None:
            why = "is not finished" if record.metrics is None else f"has no stored {SPLITS[name]} scores"
            return unpaired(f"{record.folder.path} {why}")
    first, second = scored
    assert first is not None and second is not None
    baseline, other = (record.tasks.names for record in records)
    if task not in other and len(baseline + other) > 2:
        return unpaired(f"that run has no task {task}")
    places = baseline.index(task), other.index(task) if task in other else 0
    if name in SPLITS and _origin(records[0], name) != _origin(records[1], name):
        return unpaired("the rows come from different data")
    if not np.array_equal(first.rows, second.rows):
        return unpaired("the runs hold out different rows" if name in SPLITS else "the runs read different rows")
    if not np.array_equal(first.labels[:, places[0]], second.labels[:, places[1]], equal_nan=True):
        return unpaired("the labels differ")
    ours, theirs = (record.tasks[place] for record, place in zip(records, places, strict=True))
    if (ours.score_kind, ours.classes) != (theirs.score_kind, theirs.classes):
        return unpaired("the tasks differ in their type or classes")
    before = first.task(places[0])
    after = second.task(places[1])
    if (change := difference(ours, before, after)) is None:
        return unpaired("there are fewer than two rows of a class")
    return {"paired": True, "rows": len(before.labels), "metric": compared_by(ours)[0].key, **asdict(change)}


def _origin(record: RunRecord, name: str) -> str:
    """The digest of the files that a split's row numbers count in."""
    digests = (record.metrics or {})["inputs"]
    return str(digests[name] or digests["train"])


def _config_rows(differing: Mapping[str, list[Any]]) -> list[list[str]]:
    """The job's own keys first. Transforms that some run lacks, which come by the dozen, are only counted."""
    types = {key: own for key, own in differing.items() if re.fullmatch(r"transforms\..*(?<!\.feature)\.type", key)}
    partial = {key.removesuffix("type"): own for key, own in types.items() if None in own}
    keys = [key for key in differing if not key.startswith(tuple(partial))]
    keys.sort(key=lambda key: key.startswith(("features.", "embedding.tables.", "transforms.", "data.contract.")))
    rows = [[key, *map(_setting, differing[key])] for key in keys[:_LISTED_KEYS]]
    if partial:
        counts = (sum(map(bool, own)) for own in zip(*partial.values(), strict=True))
        rows.append(["transforms that not all have", *map(str, counts)])
    rows += [[f"({len(keys) - _LISTED_KEYS} more keys: see --json)"]] * (len(keys) > _LISTED_KEYS)
    return rows or [["(the same config)"]]


def describe(result: Mapping[str, Any]) -> str:
    runs = result["runs"]
    paths = [run["run"] for run in runs]
    short = [Path(path.partition("?")[0] if "://" in path else path).resolve().name for path in paths]
    names = short if len(set(short)) == len(short) else paths
    rows = _config_rows(result["config"])
    rows += [[""], ["steps", *(f"{run['steps']:,}{'' if run['finished'] else ' (unfinished)'}" for run in runs)]]
    rows += [["rows/s", *(text.figure(run["rows_per_second"], ",.0f") for run in runs)]]
    several = len({task for run in runs for tasks in run["metrics"].values() for task in tasks}) > 1

    def title(split: str, task: str) -> str:
        return SPLITS.get(split, split) + f" {task}" * several

    found = dict.fromkeys((split, task) for run in runs for split, tasks in run["metrics"].items() for task in tasks)
    for split, task in found:
        results = [run["metrics"].get(split, {}).get(task, {}) for run in runs]
        for key in sorted(dict.fromkeys(key for own in results for key in own), key=lambda key: key == "rows"):
            values = [own.get(key) for own in results]
            if key not in _UNLISTED_METRICS and any(value is not None for value in values):
                form = "," if key == "rows" else ".4f"
                rows.append(
                    [f"{title(split, task)} {metric_title(key)}", *(text.figure(value, form) for value in values)]
                )

    lines = []
    compared = list(dict.fromkeys(metric_title(entry["metric"]) for entry in result["differences"] if entry["paired"]))
    for entry in result["differences"]:
        start = f"{names[paths.index(entry['run'])]}, {title(entry['split'], entry['task'])}"
        if entry["paired"]:
            spec = MetricSpec.parse(entry["metric"])
            worst, best = sorted(spec.kind.goodness(entry[end]) for end in ("low", "high"))
            verdict = "better" if worst > 0 else "worse" if best < 0 else "within chance"
            start += f" {spec.title}" * (len(compared) > 1)
            lines.append(
                f"{start}: {entry['difference']:+.4f} ({entry['low']:+.4f} to {entry['high']:+.4f}), {verdict}"
            )
        else:
            lines.append(f"{start}: no interval, as {entry['reason']}")
    ending = ["The intervals cover the choice of rows, not that of train.seed."] * any(
        entry["paired"] for entry in result["differences"]
    )
    if not lines or any(not entry["paired"] and entry["split"] != "data" for entry in result["differences"]):
        ending.append("Pass --data P to score every run on the same rows.")
    table = text.table(["", *names], [row + [""] * (len(runs) + 1 - len(row)) for row in rows])
    method = " (DeLong)" * (compared == ["AUC"])
    heading = text.one_line(
        f"{', '.join(compared) or 'Difference'} against {names[0]}, with a paired 95% interval{method}:"
    )
    return "\n".join([table, "", *([heading, text.bullets(lines)] if lines else []), *ending])


def _setting(value: Any) -> str:
    spelled = "-" if value is None else dump_yaml([value], inline=True).strip()[1:-1]
    return spelled if len(spelled) <= 44 else f"{spelled[:16]}...{spelled[-25:]}"
