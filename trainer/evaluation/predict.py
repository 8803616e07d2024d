"""Writes a scorer's scores beside the rows, at any world size."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from jagline.batches.encode.counts import IdCounts
from jagline.batches.sources.base import Source
from jagline.configs.common.store_path import Location
from jagline.trainer.evaluation.scorer import Scorer, total_counts
from jagline.trainer.evaluation.shift import Shares, report_out_of_range, warn_of_shift
from jagline.trainer.evaluation.writers import beside_scores, write_scores
from jagline.trainer.runs.shared_scratch import shared_scratch


def predict_rows(
    scorer: Scorer, source: Source, keep: Sequence[str], out: Location | None, usual: Shares | None
) -> pa.Table | None:
    """Writes to `out`, or else returns the table on rank 0. `usual` is what the model met in validation."""
    counts: dict[str, IdCounts] = {}
    with _spooled_scores(scorer, counts, out) as parts:
        counts = total_counts(scorer.world, counts)
        report_out_of_range(counts, source.name)
        warn_of_shift(usual, counts, source.name)
        if not scorer.world.is_rank_zero:
            return None
        tables = beside_scores(source, keep, scorer.tasks, parts)
        if out is None:
            return pa.concat_tables(tables)
        write_scores(out, tables)
        return None


@contextmanager
def _spooled_scores(scorer: Scorer, counts: dict[str, IdCounts], out: Location | None) -> Iterator[list[np.ndarray]]:
    """Scores all rows into a file for each rank, and gives rank 0 those files in order, mapped into memory."""
    world = scorer.world
    with shared_scratch(world, out) as folder:
        with (folder / str(world.rank)).open("wb") as file:
            for batch in scorer.batches(counts):
                file.write(scorer.tasks.scores(batch.outputs).tobytes())
        world.share(folder)
        paths = [folder / str(rank) for rank in range(world.size) if world.is_rank_zero]
        width = scorer.tasks.width
        yield [np.memmap(path, np.float64, "r").reshape(-1, width) for path in paths if path.stat().st_size]
