"""Runs a model over a set of rows on all ranks, each row once."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict

from torch import Tensor

from jagline.batches.encode.counts import IdCounts, add_counts
from jagline.batches.features.encoder import Encoder
from jagline.batches.loading.loader import load_steps
from jagline.batches.loading.training_batch import TrainingBatch
from jagline.batches.loading.windows import WindowReader
from jagline.batches.planning.assignment import Assignment
from jagline.batches.planning.plan import DataPlan
from jagline.batches.planning.splits import Selection
from jagline.trainer.engine import Engine
from jagline.trainer.network.embedder import scoring_rows
from jagline.trainer.runtime.distributed import World

log = logging.getLogger("jagline")


def scoring_reader(
    selection: Selection, encoder: Encoder, world: World, labelled: bool, cache_bytes: int = 0
) -> WindowReader:
    plan = DataPlan(selection, encoder.config.data.window_rows)
    return WindowReader(plan, encoder, labelled, False, cache_bytes, world.cores)


def score_rows(
    engine: Engine, reader: WindowReader, counts: dict[str, IdCounts]
) -> Iterator[tuple[TrainingBatch, Tensor]]:
    """This rank's share of the rows, which is one unbroken stretch, in order. `counts` gains its tallies."""
    config, world = engine.config, engine.world
    batch_size = max(config.train.batch_size, scoring_rows(engine.encoder.layout) * world.size)
    steps = load_steps(reader, 0, Assignment([(0, reader.plan.rows)], batch_size, world.size), world.rank)
    with closing(engine.maker.prefetched(steps, config.data.prefetch, world.cores)) as batches:
        for batch, outputs in engine.score(batches):
            add_counts(counts, batch.position.counts)
            yield batch, outputs


def total_counts(world: World, counts: dict[str, IdCounts]) -> dict[str, IdCounts]:
    total: dict[str, IdCounts] = {}
    for part in world.all_gather({column: asdict(tally) for column, tally in counts.items()}):
        add_counts(total, {column: IdCounts(**tally) for column, tally in part.items()})
    return total


def report_out_of_range(counts: Mapping[str, IdCounts], where: str) -> None:
    found = [
        f"{column}: {tally.out_of_range:,}"
        + (f" (from {tally.smallest} to {tally.largest})" if tally.smallest is not None else "")
        for column, tally in counts.items()
        if tally.out_of_range
    ]
    if found and log.isEnabledFor(logging.INFO):
        log.warning("IDs out of range in %s were treated as missing. %s.", where, "; ".join(found))
    late = [f"{column}: {tally.future:,}" for column, tally in counts.items() if tally.future]
    if late and log.isEnabledFor(logging.INFO):
        log.warning(
            "Events later than their row's time in %s were dropped. %s. If that is the wrong time, set data.time.",
            where,
            "; ".join(late),
        )
