"""`train.monitor`: reduces a validation's metrics to the one figure that picks the best model."""

from collections.abc import Mapping
from typing import Any

from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.run import RunConfig
from jagline.trainer.tasks.metrics.registry import MetricSpec, metric_specs
from jagline.trainer.tasks.registry import Tasks


class Monitor:
    """Computes the monitored figure. With several tasks, it is the weighted sum of one metric over the tasks."""

    def __init__(self, config: RunConfig) -> None:
        tasks = Tasks(config)
        keys = [{spec.key for spec in specs} for specs in metric_specs(config, tasks)]
        self._weights = {task.name: task.config.weight for task in tasks}
        if config.train.monitor:
            self.name = config.train.monitor
        elif len(tasks) > 1 and "loss" in keys[0]:
            self.name = "loss"  # tasks of different kinds, or amounts in different units, have nothing else in common
        else:
            self.name = tasks[0].metrics[0]
        only_task, _, metric = self.name.rpartition("/")
        self.metric = MetricSpec.parse(metric, "train.monitor")
        if self.metric.kind.higher_is_better is None:
            raise UserError(f"train.monitor: {metric} says nothing about the model. Choose {tasks[0].metrics[0]}.")
        if only_task:
            if only_task not in tasks.names:
                advice = suggestion(only_task, tasks.names)
                raise UserError(f"train.monitor: there is no task {only_task!r}. {advice}")
            if self.metric.key not in keys[tasks.names.index(only_task)]:
                raise UserError(f"train.monitor: {metric} does not measure the task {only_task!r}.")
            self._weights = {only_task: 1.0}
        monitored = [task for task in tasks if task.name in self._weights]
        fallbacks = [MetricSpec.parse(name) for task in monitored for name in task.metrics[:2]]
        self._choices = [self.metric, *fallbacks]

    def __call__(self, metrics: Mapping[str, Any]) -> float:
        """Returns the figure, for which higher is better.

        If the labels leave the metric undefined, as a single class does an AUC, the tasks' first metrics stand in.
        """
        by_task = metrics.get("tasks") or dict.fromkeys(self._weights, metrics)
        for spec in self._choices:
            defined = [task for task in self._weights if by_task[task].get(spec.key) is not None]
            if defined:
                return float(sum(self._weights[task] * spec.kind.goodness(by_task[task][spec.key]) for task in defined))
        return 0.0
