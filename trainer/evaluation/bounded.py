"""Metrics in bounded memory: each rank updates its own, and rank 0 merges them."""

import numpy as np
import torch

from jagline.batches.features.encoder import NO_GROUP
from jagline.batches.keys.hashing import uniform
from jagline.trainer.evaluation.collecting import Collector, TaskRows, by_task, figures
from jagline.trainer.evaluation.scorer import ScoredBatch, Scorer
from jagline.trainer.tasks.metrics.base import Metric
from jagline.trainer.tasks.metrics.registry import Figures, MetricSpec

_ROWS_PER_UPDATE = 1 << 18  # each update waits for the device
_SAMPLE_SALT = 17


class BoundedMetrics(Collector):
    """Updates each metric as the batches come, and keeps none of them.

    A metric that has no bounded form sees only `share` of the groups, or of the rows if they have no groups.
    """

    def __init__(self, scorer: Scorer, specs: list[list[MetricSpec]], share: float) -> None:
        super().__init__(scorer, specs)
        self._world = scorer.world
        self._share = share
        self._waiting_rows = 0
        self._metrics: list[dict[MetricSpec, Metric]] = []
        for task, task_specs in zip(scorer.tasks, specs, strict=True):
            if any(spec.key == "auc" for spec in task_specs):
                task_specs = [*task_specs, MetricSpec.parse("auc_error_bound")]
            self._metrics.append({spec: spec.build(task, bounded=True) for spec in task_specs})
        self._counts = torch.zeros(len(specs), 2, dtype=torch.long)  # labelled rows, and those without a weight

    def add(self, batch: ScoredBatch) -> None:
        super().add(batch)
        self._waiting_rows += len(batch.outputs)
        if self._waiting_rows >= _ROWS_PER_UPDATE:
            self._update()

    def finish(self) -> list[Figures]:
        self._update()
        results = []
        for metrics, (rows, unweighed) in zip(self._metrics, self._world.sum(self._counts).tolist(), strict=True):
            usable = [spec for spec in metrics if not (spec.weighted and unweighed)]
            values = {spec.key: self._merged(metrics.pop(spec)) for spec in usable}
            results.append(figures(rows, values, warn_of_weights=unweighed > 0 and self._world.is_rank_zero))
        return list(self._world.broadcast(lambda: results))

    def _update(self) -> None:
        scored = self._scorer.scored(self._scorer.joined(self._batches))
        self._batches = []
        self._waiting_rows = 0
        for index, rows in enumerate(by_task(scored)):
            self._counts[index] += torch.tensor([len(rows.row_ids), int(np.isnan(rows.weighted.weights).sum())])
            groups = np.asarray(scored.groups)[scored.known(index)]
            sampled = uniform(np.where(groups == NO_GROUP, rows.row_ids, groups), _SAMPLE_SALT) < self._share
            sample = TaskRows(rows.row_ids[sampled], rows.plain.take(sampled), rows.weighted.take(sampled))
            for spec, metric in self._metrics[index].items():
                metric.update(sample.seen_by(spec) if metric.keeps_rows else rows.seen_by(spec))

    def _merged(self, metric: Metric) -> float | None:
        """Returns the metric over all ranks' rows on rank 0, and None elsewhere."""
        for state in self._world.gather(torch.from_numpy(np.atleast_1d(metric.state())))[1:]:
            metric.merge(state.numpy())
        return metric.compute() if self._world.is_rank_zero else None
