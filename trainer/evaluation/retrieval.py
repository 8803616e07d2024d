"""Ranks the whole catalogue for each held-out user. Each rank holds all item vectors, and takes its share of users."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from jagline.batches.encode.block import Ragged
from jagline.batches.encode.counts import IdCounts
from jagline.batches.events.encoder import EventEncoder
from jagline.batches.events.training_batch import EventBatchMaker
from jagline.batches.loading.loader import load_steps
from jagline.batches.loading.windows import WindowReader
from jagline.batches.planning.assignment import Assignment
from jagline.configs.common.errors import UserError
from jagline.trainer.engine import Engine
from jagline.trainer.evaluation.scoring import score_rows
from jagline.trainer.retrieval.top_k import Top, or_popular, top_by_popularity, top_by_product
from jagline.trainer.tasks.metrics.base import Outcomes
from jagline.trainer.tasks.metrics.lists import list_outcomes
from jagline.trainer.tasks.metrics.registry import Figures, metric_specs

_CATALOGUE_ROWS, _BASELINE_ROWS = 1 << 15, 1024

# From whole histories, how many items to give, and those to leave out.
Recommend = Callable[[Ragged, int, Ragged | None], Top]


def catalogue_vectors(engine: Engine) -> Tensor:
    """[items, dim] on every rank's device, through the sharded lookups."""
    maker, world, count = engine.maker, engine.world, len(_encoder(engine).catalogue)
    assert isinstance(maker, EventBatchMaker)
    share = -(-count // world.size)
    rows = np.minimum(np.arange(share) + world.rank * share, count - 1)
    batches = (maker.of_items(rows[start : start + _CATALOGUE_ROWS]) for start in range(0, share, _CATALOGUE_ROWS))
    ours = torch.cat([vectors for _, vectors in engine.score(batches)])
    parts = [ours]
    if world.size > 1:
        dist.all_gather(parts := [torch.empty_like(ours) for _ in range(world.size)], ours)
    return torch.cat(parts)[:count]


def evaluate_retrieval(engine: Engine, reader: WindowReader, counts: dict[str, IdCounts]) -> Figures:
    metrics = _ListMetrics(engine)
    for lists in held_out_lists(engine, reader, counts, metrics.k):
        metrics.update(lists)
    return metrics.finish()


def held_out_lists(engine: Engine, reader: WindowReader, counts: dict[str, IdCounts], k: int) -> Iterator[Outcomes]:
    """For this rank's share of the users, in order."""
    candidates = catalogue_vectors(engine)
    for batch, queries in score_rows(engine, reader, counts):
        if not (queries.isfinite().all() and candidates.isfinite().all()):
            raise UserError("The model's scores are not finite. Train again with a lower learning rate.")
        events, rows = vars(batch)["events"], np.arange(len(queries))
        history, targets = events.seen.take(rows), events.targets.take(rows)
        top = top_by_product(queries, candidates, k, _left_out(engine, history))
        yield _outcomes(engine, top, history, targets)


def evaluate_baselines(engine: Engine, windows: Any, readers: dict[str, WindowReader]) -> dict[str, dict[str, Figures]]:
    """By split and baseline. `windows` is the source of the training rows."""
    from jagline.trainer.retrieval.candidates.item_knn import ItemKnn

    catalogue = _encoder(engine).catalogue
    baselines: dict[str, Recommend] = {
        "popularity": lambda history, k, seen: top_by_popularity(catalogue.events, len(history.lengths), k, seen),
        "item_knn": ItemKnn(windows, catalogue).top,
    }
    results = {}
    for split, reader in readers.items():
        lists = {name: _ListMetrics(engine) for name in baselines}
        for history, targets in _held_out(engine, reader):
            for name, recommend in baselines.items():
                top = recommend(history, lists[name].k, _left_out(engine, history))
                lists[name].update(_outcomes(engine, top, history, targets))
        results[split] = {name: own.finish() for name, own in lists.items()}
    return results


def _held_out(engine: Engine, reader: WindowReader) -> Iterator[list[Ragged]]:
    world = engine.world
    assignment = Assignment([(0, reader.plan.rows)], _BASELINE_ROWS * world.size, world.size)
    return (step.block.sequences for step in load_steps(reader, 0, assignment, world.rank))


def _encoder(engine: Engine) -> EventEncoder:
    assert isinstance(engine.encoder, EventEncoder)
    return engine.encoder


def _left_out(engine: Engine, history: Ragged) -> Ragged | None:
    return history if engine.config.events.exclude_seen else None


def _outcomes(engine: Engine, top: Top, history: Ragged, targets: Ragged) -> Outcomes:
    catalogue = _encoder(engine).catalogue
    return list_outcomes(or_popular(top, history.lengths > 0, catalogue.events)[0], targets, len(catalogue))


class _ListMetrics:
    """Of one recommender."""

    def __init__(self, engine: Engine) -> None:
        self._world, tasks = engine.world, engine.dense.tasks
        (specs,) = metric_specs(engine.config, tasks)
        self._metrics = {spec.key: spec.build(tasks[0]) for spec in specs}
        self.k, self._users = max(spec.k or 1 for spec in specs), 0
        nobody = Ragged(np.zeros(1, np.int64), {"ids": np.zeros(0, np.int64)})  # a rank may get no user
        self.update(list_outcomes(np.zeros((0, self.k), np.int64), nobody, len(_encoder(engine).catalogue)))

    def update(self, lists: Outcomes) -> None:
        self._users += len(lists.labels)
        for metric in self._metrics.values():
            metric.update(lists)

    def finish(self) -> Figures:
        figures: Figures = {"rows": int(self._world.sum(torch.tensor([self._users])))}
        for key, metric in self._metrics.items():
            for state in self._world.gather(torch.from_numpy(metric.state()))[1:]:
                metric.merge(state.numpy())
            figures[key] = metric.compute()
        return dict(self._world.broadcast(lambda: figures))
