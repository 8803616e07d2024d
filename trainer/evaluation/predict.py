"""A stored run, loaded at any world size to evaluate or predict."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.batches.encode.counts import IdCounts
from jagline.batches.features.encoder import Encoder
from jagline.batches.planning.splits import Selection
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.embeddings.checkpoint.state import StoredTables
from jagline.trainer.engine import Engine
from jagline.trainer.evaluation.evaluator import evaluate_rows
from jagline.trainer.evaluation.scoring import (
    report_out_of_range,
    score_rows,
    scoring_reader,
    total_counts,
)
from jagline.trainer.evaluation.shift import warn_of_shift
from jagline.trainer.evaluation.writers import beside_scores, write_scores
from jagline.trainer.runs.files import scratch
from jagline.trainer.runs.folder import Checkpoint
from jagline.trainer.runtime.distributed import World


class LoadedRun:
    def __init__(self, checkpoint: Checkpoint, encoder: Encoder, world: World) -> None:
        self.engine, self._world = Engine(encoder, world), world
        self._shares = (checkpoint.progress.best or {}).get("shares")
        self.engine.load(StoredTables(checkpoint.rank_folders), dense_optimizer=False)

    def evaluate(self, source: Source) -> dict[str, Any]:
        result = evaluate_rows(
            self.engine, scoring_reader(Selection.everything(source), self.engine.encoder, self._world, True)
        )
        report_out_of_range(result.counts, source.name)
        warn_of_shift(self._shares, result.counts, source.name)
        return result.metrics

    def predict(self, source: Source, keep: Sequence[str], out: Path | None) -> pa.Table | None:
        """Writes to `out`, or else returns the table on rank 0."""
        with self._scored(source, out) as parts:
            if not self._world.is_rank_zero:
                return None
            tables = beside_scores(source, keep, self.engine.dense.tasks, parts)
            if out is None:
                return pa.concat_tables(tables)
            write_scores(out, tables)
            return None

    def scores(self, source: Source) -> np.ndarray | None:
        """[rows, scores], on rank 0."""
        with self._scored(source, None) as parts:
            return np.concatenate(parts) if parts else None

    @contextmanager
    def _scored(self, source: Source, out: Path | None) -> Iterator[list[np.ndarray]]:
        """On rank 0, the scores in order. Each rank's wait in a file of their own."""
        world, tasks = self._world, self.engine.dense.tasks
        reader = scoring_reader(Selection.everything(source), self.engine.encoder, world, False)
        with ExitStack() as stack:
            folder = Path(world.broadcast(lambda: _scratch_folder(stack, out)))
            counts: dict[str, IdCounts] = {}
            with (folder / str(world.rank)).open("wb") as file:
                for _, outputs in score_rows(self.engine, reader, counts):
                    file.write(tasks.scores(outputs).tobytes())
            report_out_of_range(counts := total_counts(world, counts), source.name)
            warn_of_shift(self._shares, counts, source.name)
            paths = [folder / str(rank) for rank in range(world.size) if world.is_rank_zero]
            yield [np.memmap(path, np.float64, "r").reshape(-1, tasks.width) for path in paths if path.stat().st_size]
            world.barrier()


def _scratch_folder(stack: ExitStack, out: Path | None) -> str:
    """Beside the output, which every machine of the job can reach."""
    try:
        beside = out.resolve() if out else Path(tempfile.gettempdir(), "scores")
        return str(stack.enter_context(scratch(beside, folder=True)))
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}.") from None
