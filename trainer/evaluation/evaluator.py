"""Scores a set of rows on all ranks, each row once, and sums up the result."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from jagline.batches.encode.counts import IdCounts, add_counts
from jagline.batches.features.encoder import Encoder
from jagline.batches.loading.loader import load_steps
from jagline.batches.loading.windows import WindowReader
from jagline.batches.planning.assignment import Assignment
from jagline.batches.planning.plan import DataPlan
from jagline.batches.planning.splits import Selection
from jagline.configs.common.errors import UserError
from jagline.trainer.engine import Engine
from jagline.trainer.evaluation.writers import score_columns
from jagline.trainer.runtime.distributed import World
from jagline.trainer.tasks import metrics

log = logging.getLogger("jagline")

_BINS = 1 << 18
_LOGIT_RANGE = 20.0
_SCORING_ROWS = 4096


def scoring_reader(
    selection: Selection, encoder: Encoder, world: World, labelled: bool, cache_bytes: int = 0
) -> WindowReader:
    plan = DataPlan(selection, encoder.config.data.window_rows or _SCORING_ROWS)
    return WindowReader(plan, encoder, labelled, False, cache_bytes, world.cores)


def score_rows(engine: Engine, reader: WindowReader, counts: dict[str, IdCounts]) -> Iterator[tuple[Any, Tensor]]:
    """This rank's share of the rows, which is one unbroken stretch, in order. `counts` gains its tallies."""
    config, world = engine.config, engine.world
    # With sequences, memory grows with the events, and the training batch is the one size known to fit.
    batch_size = max(config.train.batch_size or 1, (64 if config.sequences else _SCORING_ROWS) * world.size)
    steps = load_steps(reader, 0, Assignment([(0, reader.plan.rows)], batch_size, world.size), world.rank)
    with closing(engine.maker.prefetched(steps, config.data.prefetch)) as batches:
        for batch, logits in engine.score(batches):
            add_counts(counts, batch.position.counts)
            yield batch, logits


def total_counts(world: World, counts: dict[str, IdCounts]) -> dict[str, IdCounts]:
    total: dict[str, IdCounts] = {}
    for part in world.all_gather({column: asdict(tally) for column, tally in counts.items()}):
        add_counts(total, {column: IdCounts(**tally) for column, tally in part.items()})
    return total


@dataclass
class Evaluation:
    metrics: dict[str, Any]
    counts: dict[str, IdCounts]
    scores: pa.Table | None  # on rank 0, unless the metrics are binned: each row's number, labels and scores


def evaluate_rows(engine: Engine, reader: WindowReader) -> Evaluation:
    world, tasks = engine.world, engine.encoder.layout.tasks
    share = engine.config.train.exact_metric_rows / max(reader.plan.rows, 1)
    bins = _Bins(len(tasks), world.device) if share < 1 else None
    grouped = engine.config.data.group is not None
    counts: dict[str, IdCounts] = {}
    empty = torch.zeros(0, 2 * len(tasks), device=world.device)
    values, keys = [empty], [empty.new_zeros(0, 1 + grouped, dtype=torch.long)]
    for batch, logits in score_rows(engine, reader, counts):
        rows = len(logits)
        kept = (
            torch.cat([logits, batch.labels[:rows]], 1),
            torch.stack([batch.row_ids, *([batch.groups] if grouped else [])], 1)[:rows],
        )
        if bins is not None:
            bins.add(logits, batch.labels[:rows])
            # Group AUC needs whole groups, so it takes a sample of them.
            sampled = (
                (batch.groups[:rows] * -7046029254386353131 >> 40) % 2**24 < share * 2**24 if grouped else slice(0)
            )
            kept = kept[0][sampled], kept[1][sampled]
        values.append(kept[0])
        keys.append(kept[1])
    gathered = world.gather(torch.cat(values)), world.gather(torch.cat(keys))
    binned = bins.metrics(world) if bins is not None else None
    scores = None

    def summary() -> dict[str, Any]:
        nonlocal scores
        (logits, labels), numbers = np.hsplit(torch.cat(gathered[0]).numpy(), 2), torch.cat(gathered[1]).numpy()
        if np.isnan(logits).any() or (binned and any(np.isnan(task["logloss"] or 0) for task in binned)):
            raise UserError(
                "The model's scores are not finite. Train again with a lower learning rate, or with scaled inputs."
            )
        results = [
            metrics.exact_metrics(labels[:, task], logits[:, task], numbers[:, 1] if grouped else None)
            for task in range(len(tasks))
        ]
        if binned is None:
            named = {
                name.replace("score", "label", 1): labels[:, task] for task, name in enumerate(score_columns(tasks))
            }
            scores = pa.table(
                {
                    "row": numbers[:, 0],
                    **named,
                    **dict(zip(score_columns(tasks), metrics.probabilities(logits).T, strict=True)),
                }
            )
        else:
            results = [
                whole | {key: sample[key] for key in sample.keys() & {"gauc"}}
                for whole, sample in zip(binned, results, strict=True)
            ]
        return results[0] | ({"tasks": dict(zip(tasks, results, strict=True))} if len(tasks) > 1 else {})

    return Evaluation(world.broadcast(summary), total_counts(world, counts), scores)


class _Bins:
    """Counts by class and logit, and the sums behind the other metrics, kept on the device."""

    def __init__(self, tasks: int, device: torch.device) -> None:
        self._counts = torch.zeros(tasks, 2, _BINS, dtype=torch.float64, device=device)
        self._sums = torch.zeros(2, tasks, dtype=torch.float64, device=device)
        self._starts = torch.arange(tasks, device=device) * 2 * _BINS

    def add(self, logits: Tensor, labels: Tensor) -> None:
        known, labels, logits = (~labels.isnan()).double(), labels.nan_to_num().double(), logits.double()
        places = ((logits.nan_to_num() / _LOGIT_RANGE + 1) * (_BINS / 2)).clamp(0, _BINS - 1).long()
        self._counts.view(-1).index_add_(0, (self._starts + labels.long() * _BINS + places).flatten(), known.flatten())
        losses = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        self._sums += (torch.stack([logits.sigmoid(), losses]) * known).sum(1)

    def metrics(self, world: World) -> list[metrics.Metrics]:
        results = []
        for (negatives, positives), (scores, logloss) in zip(
            world.sum(self._counts).numpy(), world.sum(self._sums).T.tolist(), strict=True
        ):
            auc, bound = metrics.binned_auc(negatives, positives)
            totals = metrics.Totals(float(negatives.sum() + positives.sum()), float(positives.sum()), scores, logloss)
            results.append(totals.metrics(auc) | {"auc_error_bound": bound})
        return results


def report_out_of_range(counts: Mapping[str, IdCounts], where: str) -> None:
    found = [
        f"{column}: {tally.out_of_range:,}"
        + (f" (from {tally.smallest} to {tally.largest})" if tally.smallest is not None else "")
        for column, tally in counts.items()
        if tally.out_of_range
    ]
    if found and log.isEnabledFor(logging.INFO):
        log.warning("IDs out of range in %s were treated as missing. %s.", where, "; ".join(found))
