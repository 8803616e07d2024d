"""A sample of labelled rows with a model that can score changed copies of them. Imports no torchrec."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from jagline.batches.planning.splits import Selection
from jagline.batches.sources.base import Source
from jagline.batches.sources.memory import MemorySource
from jagline.configs.common.errors import UserError
from jagline.trainer.bundles.columns import Columns
from jagline.trainer.bundles.row_model import RowModel
from jagline.trainer.evaluation.bundle_scoring import BundleScorer
from jagline.trainer.evaluation.sampling import sample_rows
from jagline.trainer.evaluation.scored import Scored
from jagline.trainer.explanation.explainer import with_same_ages
from jagline.trainer.insight.record import SPLITS, RunRecord
from jagline.trainer.workloads.stored import StoredModel, StoredRun

GIVEN = "data"  # stands where a split's name would, for rows that the caller gave

_MOST_ROWS = 1 << 16
_FEWEST_ROWS = 256
_READ_ROWS = 5_000_000
_SCORING_SECONDS = 10.0


@dataclass
class Sample:
    """Labelled rows in a random order, so that any leading run of them is a sample too."""

    split: str  # `valid`, `test` or `GIVEN`
    model: RowModel
    inputs: Columns  # as a caller gives them
    columns: Columns  # as the encoder reads them, with those of side tables
    scored: Scored
    rows_per_second: float

    def __len__(self) -> int:
        return len(self.scored.rows)

    def affordable_rows(self, seconds: float, passes: int) -> int:
        """Returns how many leading rows can be scored `passes` times in about this many seconds."""
        return _rounded_rows(self.rows_per_second * seconds / passes, len(self))

    def rescored(self, count: int, replaced: Mapping[str, pa.Array]) -> Scored:
        """Returns the scores of the first `count` rows, with other values in the `replaced` columns."""
        columns = self.changed_columns(count, replaced)
        chunk_rows = self.model.chunk_rows
        parts = []
        for start in range(0, count, chunk_rows):
            chunk = {name: values.slice(start, chunk_rows) for name, values in columns.items()}
            parts.append(self.model.block_outputs(self.model.encoder.encode(chunk)))
        outputs = torch.cat(parts)
        tasks = self.model.tasks
        return Scored(
            self.scored.rows[:count], self.scored.labels[:count], tasks.scores(outputs), tasks, outputs.numpy()
        )

    def changed_columns(self, count: int, replaced: Mapping[str, pa.Array]) -> Columns:
        """Returns the first `count` rows with the `replaced` columns. A history's events keep their ages."""
        config = self.model.encoder.config
        original = {name: values[:count] for name, values in self.columns.items()}
        columns = original | dict(replaced)
        row_time = config.data.time
        if row_time is not None and row_time in replaced:
            for times in {sequence.times for sequence in config.sequences.values() if sequence.times} - set(replaced):
                columns[times] = with_same_ages(original[times], original[row_time], columns[row_time])
        return columns


def sample_of_given_rows(stored: StoredModel, source: Source) -> Sample:
    """Returns a sample of a source that `stored.open_rows` gave."""
    return _scored_sample(GIVEN, stored.row_model, Selection.everything(source))


def sample_of_held_out_rows(record: RunRecord) -> Sample:
    """Returns a sample of the validation rows, or else of the test rows.

    Validation rows come first, as whoever reads about slices and features will go on to tune.

    Raises:
        UserError: If the run has neither, or they cannot be read any more.
    """
    problems = []
    for split in SPLITS:
        try:
            selection = record.held_out(split)
        except UserError as error:
            problems.append(error)
            continue
        if selection is not None:
            # A final pass trains on the validation rows, so those are scored by the model from before it.
            stored = StoredRun(record.folder.path, final=False) if split == "valid" else record.stored
            return _scored_sample(split, stored.row_model, selection)
    raise problems[0] if problems else UserError("The run has no validation or test rows.")


def _scored_sample(split: str, model: RowModel, selection: Selection) -> Sample:
    """Samples as many rows as the model scores in a few seconds."""
    source = selection.source
    labels = [source.require(str(task.config.label)) for task in model.tasks]
    inputs = filter(None, (source.find(column.name) for column in model.reader.all_columns))
    rows = sample_rows(selection, list(dict.fromkeys([*inputs, *labels])), _MOST_ROWS, _READ_ROWS)
    if not len(rows):
        raise UserError(f"{source.name} has no rows to score.")

    def scored(count: int) -> tuple[Scored, float]:
        start = time.perf_counter()
        scorer = BundleScorer(model, MemorySource(rows[:count], f"a sample of {source.name}"), labelled=True)
        result = scorer.scored(scorer.joined(scorer.batches({})))
        return result, len(result.rows) / (time.perf_counter() - start)

    scored(1)  # The first call is slow, and must not count in the rate.
    _, rows_per_second = scored(_FEWEST_ROWS)
    count = _rounded_rows(rows_per_second * _SCORING_SECONDS, len(rows))
    scores, rows_per_second = scored(count)
    columns = model.read(rows[:count])
    return Sample(split, model, columns, model.with_side_columns(columns), scores, rows_per_second)


def _rounded_rows(wanted: float, available: int) -> int:
    """Rounds down to a power of two, so that noise in the timing rarely changes the result."""
    return min(max(1 << int(np.log2(max(wanted, 1))), _FEWEST_ROWS), available)
