"""Exact metrics: rank 0 gathers every row's outputs."""

import numpy as np

from jagline.trainer.evaluation.collecting import Collector, by_task, figures
from jagline.trainer.evaluation.scorer import ScoredBatch
from jagline.trainer.tasks.metrics.registry import Figures


class ExactMetrics(Collector):
    """Keeps every batch until `finish`, and leaves the scores in `scored`."""

    def finish(self) -> list[Figures]:
        everything = self._scorer.gathered(self._batches)
        self._batches = []
        return list(self._scorer.world.broadcast(lambda: self._measure(everything)))

    def _measure(self, everything: ScoredBatch) -> list[Figures]:
        self.scored = self._scorer.scored(everything)
        results = []
        for task, specs, rows in zip(self._scorer.tasks, self._specs, by_task(self.scored), strict=True):
            unweighable = bool(np.isnan(rows.weighted.weights).any())
            usable = [spec for spec in specs if not (spec.weighted and unweighable)]
            values = {spec.key: spec.measure(task, rows.seen_by(spec)) for spec in usable}
            results.append(figures(len(rows.row_ids), values, warn_of_weights=unweighable))
        return results
