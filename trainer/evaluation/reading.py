"""Held-out rows, read and encoded in order, with each rank taking one unbroken stretch."""

from collections.abc import Generator

from jagline.batches.features.encoder import Encoder
from jagline.batches.loading.loader import Step, load_steps
from jagline.batches.loading.windows import WindowReader
from jagline.batches.planning.assignment import Assignment
from jagline.batches.planning.plan import DataPlan
from jagline.batches.planning.splits import Selection
from jagline.trainer.network.embedder import scoring_rows
from jagline.trainer.runtime.distributed import World


def scoring_reader(
    selection: Selection, encoder: Encoder, world: World, labelled: bool, cache_bytes: int = 0
) -> WindowReader:
    """Returns a reader of the selected rows in their own order."""
    plan = DataPlan(selection, encoder.config.data.window_rows)
    return WindowReader(plan, encoder, labelled, False, cache_bytes, world.cores)


def scoring_steps(reader: WindowReader, world: World, most_rows: int | None = None) -> Generator[Step, None, None]:
    """Yields this rank's steps, of at most `most_rows` rows. All ranks get equally many, padded to the same size."""
    encoder = reader.encoder
    batch_size = max(encoder.config.train.batch_size, scoring_rows(encoder.layout) * world.size)
    if most_rows is not None:
        batch_size = min(batch_size, most_rows * world.size)
    return load_steps(reader, 0, Assignment([(0, reader.plan.rows)], batch_size, world.size), world.rank)
