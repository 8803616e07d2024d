"""`train.monitor`: one figure from a validation, by which the best model is picked."""

from collections.abc import Mapping
from typing import Any

from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.run import RunConfig
from jagline.trainer.tasks.metrics.registry import MetricSpec, metric_specs
from jagline.trainer.tasks.registry import Tasks


class Monitor:
    """Several tasks count by their weights, and always by one and the same metric."""

    def __init__(self, config: RunConfig) -> None:
        tasks = Tasks(config)
        keys = [{spec.key for spec in specs} for specs in metric_specs(config, tasks)]
        self._weights = {task.name: task.config.weight for task in tasks}
        # Tasks of different kinds, or amounts in different units, have only their losses in common.
        self.name = config.train.monitor or ("loss" if len(tasks) > 1 and "loss" in keys[0] else tasks[0].metrics[0])
        only, _, metric = self.name.rpartition("/")
        self.metric = MetricSpec.parse(metric, "train.monitor")
        if self.metric.kind.higher_is_better is None:
            raise UserError(f"train.monitor: {metric} says nothing about the model. Choose {tasks[0].metrics[0]}.")
        if only:
            if only not in tasks.names:
                raise UserError(f"train.monitor: there is no task {only!r}. {suggestion(only, tasks.names)}")
            if self.metric.key not in keys[tasks.names.index(only)]:
                raise UserError(f"train.monitor: {metric} does not measure the task {only!r}.")
            self._weights = {only: 1.0}
        own = [MetricSpec.parse(name) for task in tasks if task.name in self._weights for name in task.metrics[:2]]
        self._choices = [self.metric, *own]

    def __call__(self, metrics: Mapping[str, Any]) -> float:
        """Higher is better. Where the labels leave the metric undefined, as one class does an AUC, the next serves."""
        by_task = metrics.get("tasks") or dict.fromkeys(self._weights, metrics)
        for spec in self._choices:
            values = {task: value for task in self._weights if (value := by_task[task].get(spec.key)) is not None}
            if values:
                return float(sum(self._weights[task] * spec.kind.goodness(value) for task, value in values.items()))
        return 0.0
