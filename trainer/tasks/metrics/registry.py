"""Finds metrics by name, and decides which of them a run measures."""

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
    """A metric as the config names it: `[weighted_]NAME[@K]`."""

    name: str
    kind: type[Metric]
    k: int | None = None
    weighted: bool = False

    @staticmethod
    def parse(text: str, key: str = "") -> "MetricSpec":
        """Reads a metric's name. `key` is the config key that it came from, for error messages."""
        match = re.fullmatch(r"(.*?)(?:@([1-9]\d*))?", text, re.DOTALL)
        assert match
        name, cut_off = match.groups()
        weighted = text.startswith(_WEIGHTED) and ":" not in text  # a user's module may have such a name
        if weighted:
            name = name.removeprefix(_WEIGHTED)
        kind = METRICS.get(name, key)
        if not (isinstance(kind, type) and issubclass(kind, Metric)):
            raise UserError(f"{key}: {name!r} must be a subclass of jagline.trainer.Metric.")
        if not cut_off:
            return MetricSpec(name, kind, kind.default_k, weighted)
        if kind.default_k is None:
            raise UserError(f"{key}: {name} has no cut-off. Write it without @{cut_off}.")
        if len(cut_off) > 9 or int(cut_off) > _LARGEST_CUT_OFF:  # int() refuses a very long text
            raise UserError(f"{key}: the cut-off of {name} may be at most {_LARGEST_CUT_OFF:,}.")
        return MetricSpec(name, kind, int(cut_off), weighted)

    @property
    def key(self) -> str:
        """The metric's key in `metrics.json`."""
        key = f"{self.name}@{self.k}" if self.k else self.name
        return _WEIGHTED + key if self.weighted else key

    @property
    def title(self) -> str:
        title = self.kind.title or self.name
        if self.k:
            title += f"@{self.k}"
        return f"weighted {title}" if self.weighted else title

    def for_task(self, task: Task) -> "MetricSpec":
        """Returns the metric that this name means for the task, which is another one for lists of items."""
        return replace(self, kind=self.kind.for_lists) if task.score_kind == "list" and self.kind.for_lists else self

    def build(self, task: Task, bounded: bool = False) -> Metric:
        kind = self.kind.bounded if bounded and self.kind.bounded else self.kind
        return kind(task, self.k)

    def measure(self, task: Task, rows: Outcomes) -> float | None:
        metric = self.build(task)
        metric.update(rows)
        return metric.compute()


def metric_specs(config: RunConfig, tasks: Tasks) -> list[list[MetricSpec]]:
    """Returns each task's metrics: its own, and then those of `train.metrics` and `train.monitor`.

    With `data.weight`, the weighted form of each follows.
    """
    asked = [_asked(text, "train.metrics", config, tasks) for text in config.train.metrics]
    if config.train.monitor:
        asked.append(_asked(config.train.monitor.rpartition("/")[2], "train.monitor", config, tasks))
    kinds = [task.score_kind for task in tasks]
    if len(set(kinds)) > 1 or kinds.count("amount") > 1:  # only the losses of such tasks can be added up
        asked.append(MetricSpec.parse("loss"))
    by_task = []
    for task in tasks:
        names = [*task.metrics, *task.group_metrics] if config.data.group else task.metrics
        specs = [MetricSpec.parse(name).for_task(task) for name in names]
        specs += [replace(spec, weighted=False) for spec in asked if task.score_kind in spec.kind.score_kinds]
        if config.data.weight:
            specs += [replace(spec, weighted=True) for spec in specs]
        by_task.append(list(dict.fromkeys(specs)))
    return by_task


def _asked(text: str, key: str, config: RunConfig, tasks: Tasks) -> MetricSpec:
    """Parses a metric that the config `key` asks for, and checks that this run can measure it."""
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
    """Returns the title for a key of stored metrics. A user's own metric keeps its key, so that nothing is imported."""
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
