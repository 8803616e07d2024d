"""Exact metrics: rank 0 gathers every row's outputs."""

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from jagline.trainer.evaluation.collecting import Collector, figures
from jagline.trainer.tasks.metrics.registry import Figures


class ExactMetrics(Collector):
    def finish(self) -> list[Figures]:
        outputs, labels, *others = self._take()
        gathered = [self._world.gather(column) for column in (outputs, labels.double(), *others)]
        return list(self._world.broadcast(lambda: self._measure([torch.cat(parts) for parts in gathered])))

    def _measure(self, columns: list[Tensor]) -> list[Figures]:
        tasks, results = self._tasks, []
        scores = tasks.scores(columns[0])
        for task, specs, rows in zip(tasks, self._specs, self._by_task(columns, scores), strict=True):
            unweighable = bool(np.isnan(rows.weighted.weights).any())
            usable = [spec for spec in specs if not (spec.weighted and unweighable)]
            values = {spec.key: spec.measure(task, rows.seen_by(spec)) for spec in usable}
            results.append(figures(len(rows.row_ids), values, unweighable))
        labels = {tasks.column_name("label", task): own for task, own in zip(tasks, columns[1].numpy().T, strict=True)}
        named = dict(zip(tasks.score_names(), scores.T, strict=True))
        self.scores = pa.table({"row": columns[3].numpy(), **labels, **named})
        return results
