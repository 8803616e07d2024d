"""The metrics by name, and which of them a run measures."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jagline.configs.common.errors import UserError
from jagline.configs.common.registry import Registry
from jagline.configs.run import RunConfig
from jagline.trainer.tasks.base import Task
from jagline.trainer.tasks.metrics.base import Metric, Outcomes
from jagline.trainer.tasks.registry import Tasks

METRICS = Registry[Metric](
    "metric",
    {
        "auc": "jagline.trainer.tasks.metrics.curves:Auc",
        "pr_auc": "jagline.trainer.tasks.metrics.curves:PrAuc",
        "auc_error_bound": "jagline.trainer.tasks.metrics.curves:AucErrorBound",
        "logloss": "jagline.trainer.tasks.metrics.pointwise:LogLoss",
        "normalized_entropy": "jagline.trainer.tasks.metrics.pointwise:NormalizedEntropy",
        "calibration": "jagline.trainer.tasks.metrics.pointwise:Calibration",
        "positive_rate": "jagline.trainer.tasks.metrics.pointwise:PositiveRate",
        "accuracy": "jagline.trainer.tasks.metrics.pointwise:Accuracy",
        "rmse": "jagline.trainer.tasks.metrics.pointwise:Rmse",
        "mae": "jagline.trainer.tasks.metrics.pointwise:Mae",
        "loss": "jagline.trainer.tasks.metrics.pointwise:TrainingLoss",
        "gauc": "jagline.trainer.tasks.metrics.ranking:GroupAuc",
        "ndcg": "jagline.trainer.tasks.metrics.ranking:Ndcg",
        "recall": "jagline.trainer.tasks.metrics.ranking:Recall",
        "mrr": "jagline.trainer.tasks.metrics.ranking:Mrr",
        "hit_rate": "jagline.trainer.tasks.metrics.lists:HitRate",
        "coverage": "jagline.trainer.tasks.metrics.lists:Coverage",
    },
)
_WEIGHTED = "weighted_"
_LARGEST_CUT_OFF = 100_000
_HEADLINE = ("auc", "gauc", "rmse", "mae", "logloss")

Figures = dict[str, Any]  # one task's metrics by key, with "rows"


@dataclass(frozen=True)
class MetricSpec:
    """`[weighted_]NAME[@K]`."""

    name: str
    kind: type[Metric]
    k: int | None = None
    weighted: bool = False

    @staticmethod
    def parse(text: str, key: str = "") -> "MetricSpec":
        match = re.fullmatch(r"(.*?)(?:@([1-9]\d*))?", text, re.DOTALL)
        assert match
        weighted = text.startswith(_WEIGHTED) and ":" not in text
        name = match[1].removeprefix(_WEIGHTED) if weighted else match[1]
        kind = METRICS.get(name, key)
        if not (isinstance(kind, type) and issubclass(kind, Metric)):
            raise UserError(f"{key}: {name!r} must be a subclass of jagline.trainer.Metric.")
        if match[2] and kind.default_k is None:
            raise UserError(f"{key}: {name} has no cut-off. Write it without @{match[2]}.")
        if match[2] and (len(match[2]) > 9 or int(match[2]) > _LARGEST_CUT_OFF):
            raise UserError(f"{key}: the cut-off of {name} may be at most {_LARGEST_CUT_OFF:,}.")
        return MetricSpec(name, kind, int(match[2]) if match[2] else kind.default_k, weighted)

    @property
    def key(self) -> str:
        """In `metrics.json`."""
        return _WEIGHTED * self.weighted + self.name + (f"@{self.k}" if self.k else "")

    @property
    def title(self) -> str:
        return "weighted " * self.weighted + (self.kind.title or self.name) + (f"@{self.k}" if self.k else "")

    def for_task(self, task: Task) -> "MetricSpec":
        return replace(self, kind=self.kind.for_lists) if task.score_kind == "list" and self.kind.for_lists else self

    def build(self, task: Task, bounded: bool = False) -> Metric:
        return (self.kind.bounded if bounded and self.kind.bounded else self.kind)(task, self.k)

    def measure(self, task: Task, rows: Outcomes) -> float | None:
        metric = self.build(task)
        metric.update(rows)
        return metric.compute()


def metric_specs(config: RunConfig, tasks: Tasks) -> list[list[MetricSpec]]:
    """Per task: its own, then those of `train.metrics` and `train.monitor`, and with `data.weight` each again."""
    named = [(text, "train.metrics") for text in config.train.metrics]
    named += [(config.train.monitor.rpartition("/")[2], "train.monitor")] if config.train.monitor else []
    asked = [_asked(text, key, config, tasks) for text, key in named]
    if len({task.score_kind for task in tasks}) > 1 or sum(task.score_kind == "amount" for task in tasks) > 1:
        asked.append(MetricSpec.parse("loss"))
    by_task = []
    for task in tasks:
        specs = [MetricSpec.parse(name) for name in (*task.metrics, *(task.group_metrics if config.data.group else ()))]
        specs = [spec.for_task(task) for spec in specs]
        specs += [replace(spec, weighted=False) for spec in asked if task.score_kind in spec.kind.score_kinds]
        specs += [replace(spec, weighted=True) for spec in specs] if config.data.weight else []
        by_task.append(list(dict.fromkeys(specs)))
    return by_task


def _asked(text: str, key: str, config: RunConfig, tasks: Tasks) -> MetricSpec:
    spec = MetricSpec.parse(text, key).for_task(tasks[0])
    if not any(task.score_kind in spec.kind.score_kinds for task in tasks):
        raise UserError(
            f"{key}: {spec.name} does not measure {' or '.join(tasks.names)}. Choose {tasks[0].metrics[0]}."
        )
    if spec.kind.needs_groups and not config.data.group:
        raise UserError(f"{key}: {spec.name} is measured within groups. Name their column with data.group.")
    if spec.weighted and not config.data.weight:
        raise UserError(f"{key}: {text} needs sample weights. Name their column with data.weight.")
    return spec


def title(key: str) -> str:
    """Of a key in stored metrics. It imports no class of a user's."""
    return key if ":" in key or key == "rows" else MetricSpec.parse(key).title


def headline(metrics: Mapping[str, Any]) -> dict[str, str]:
    """Returns one task's main figures as text, by title. The last one counts the rows or the users."""
    keys = list(_HEADLINE) if "auc" in metrics else [*_HEADLINE, "accuracy"]
    unit = "rows"
    if "hit_rate@10" in metrics:
        keys = ["hit_rate@10", "ndcg@10", "coverage@10"]
        unit = "users"
    figures = {title(key): f"{metrics[key]:.4f}" for key in keys if metrics.get(key) is not None}
    return figures | {unit: f"{metrics['rows']:,}"}


def describe(metrics: Mapping[str, Any]) -> str:
    """Returns the main figures in one line, for a person to read."""
    if "tasks" in metrics:
        return "; ".join(f"{task}: {describe(values)}" for task, values in metrics["tasks"].items())
    *figures, (unit, count) = headline(metrics).items()
    return ", ".join([*(f"{name} {value}" for name, value in figures), f"{count} {unit}"])
