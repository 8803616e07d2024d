"""`jagline explain`: each input column's contribution to the scores of a file's rows."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError
from jagline.batches.encode.counts import IdCounts, count_missing
from jagline.batches.planning.reading import located
from jagline.batches.sources.base import Source
from jagline.batches.sources.opening import scoped
from jagline.configs.common.errors import UserError
from jagline.configs.loading import Overrides
from jagline.trainer.evaluation.shift import report_out_of_range, warn_of_shift
from jagline.trainer.evaluation.writers import KeptColumns
from jagline.trainer.runs.inputs import Data, PathLike
from jagline.trainer.runs.table_files import check_table, write_table
from jagline.trainer.runtime.slurm import take_rank_from_slurm
from jagline.trainer.storage.locations import location
from jagline.trainer.workloads.rows.workload import LabelledRows
from jagline.trainer.workloads.stored import open_model

if TYPE_CHECKING:
    from jagline.trainer.bundles.row_model import RowModel
    from jagline.trainer.explanation.bundle_explainer import BundleExplainer

log = logging.getLogger("jagline")

NOT_FOR_RECOMMENDERS = (
    "recommends items, and has no score to share out among columns. To learn why an item is in a list, use "
    '`jagline recommend --reasons`, or POST /recommend with "reasons": true.'
)
_CHUNK_ROWS = 1024
_CHUNK_VALUES = 1 << 21
_SECONDS_BETWEEN_LOGS = 15


def explain(
    model: PathLike,
    data: Data,
    out: PathLike | None = None,
    keep: Sequence[str] = (),
    overrides: Overrides = (),
    allow_custom_head: bool = False,
) -> pa.Table | None:
    """Shares out each row's score among the input columns, as Shapley values.

    `base` plus a row's contributions is the logit of its score, or a regression's value. A row's result depends on
    that row and the model alone. It runs in one process, on the CPU, and needs no TorchRec.

    Args:
        model: A run, a bundle, or a folder that training publishes to.
        data: The rows: files, a folder, a glob, a URI, an Arrow table, a DataFrame or a list of dicts.
        out: The file to write, in the format that its name says.
        keep: Input columns to copy in front of the results.
        overrides: Config keys to set, such as `data.where`.
        allow_custom_head: Whether a bundle may import the classes of yours that it names.

    Returns:
        None if `out` is given. Otherwise a table with one row per input row, in order: the `keep` columns, `score`,
        `base`, and `contribution_COLUMN` for each input column. With several tasks or classes, each `score_NAME` has
        its own `base_NAME` and `contribution_NAME_COLUMN`.

    Raises:
        UserError: If the model recommends items, a column is absent, a value cannot be read, or `out` would replace
            a file that `explain` did not write.

    Example:
        ```python
        from jagline.trainer import explain, train

        rows = [{"age": age % 60, "city": "AB"[age % 2], "bought": age % 60 > 40} for age in range(600)]
        train(data=rows, label="bought", out="runs/explained")
        print(explain("runs/explained", rows[:3], keep=["age"]).to_pylist())
        ```
    """
    take_rank_from_slurm()
    if os.environ.get("RANK", "0") != "0":
        return None
    stored = open_model(model, overrides, allow_custom_head)
    if not isinstance(stored.workload, LabelledRows):
        raise UserError(f"{stored.path} {NOT_FOR_RECOMMENDERS}")
    source = stored.open_rows(scoped(data, stored.config.data), labelled=False)
    path = None if out is None else location(out)
    if path is not None:
        check_table(path, [source.as_given(), *stored.inputs], "contribution_.*", "a file of explanations")
    from jagline.trainer.explanation.bundle_explainer import BundleExplainer

    row_model = stored.row_model
    explainer = BundleExplainer(row_model)
    kept = KeptColumns(source, [keep] if isinstance(keep, str) else keep, explainer.empty_table().column_names)
    tables = map(kept.beside, _explained_chunks(row_model, explainer, source))
    if path is None:
        return pa.concat_tables(tables)
    write_table(path, tables)
    return None


def _explained_chunks(model: "RowModel", explainer: "BundleExplainer", source: Source) -> Iterator[pa.Table]:
    """Yields at least one table, so that a source without rows still gives a file with the right columns."""
    log.info(
        "Explaining %s row(s), with %s predictions each.", f"{source.rows:,}", f"{explainer.predictions_per_row:,}"
    )
    names = list(dict.fromkeys(filter(None, (source.find(column.name) for column in model.reader.all_columns))))
    chunk_rows = max(min(_CHUNK_ROWS, _CHUNK_VALUES // explainer.empty_table().num_columns), 1)
    counts: dict[str, IdCounts] = {}
    progress = _Progress(source.rows)
    for group in source.row_groups:
        first_row = 0
        for chunk in source.read(group, names, chunk_rows):
            try:
                columns = model.read(chunk)
                count_missing(counts, columns)
                table = explainer.table_of(model, columns, counts)
            except BadValueError as error:
                raise located(error, source, group, range(first_row, first_row + len(chunk))) from None
            first_row += len(chunk)
            progress.add(len(chunk))
            yield table
    if not progress.rows:
        yield explainer.empty_table()
    report_out_of_range(counts, source.name)
    warn_of_shift(model.shares, counts, source.name)


class _Progress:
    """Logs now and then how long the rest will take, since a large file takes far longer than `predict` does."""

    def __init__(self, total_rows: int) -> None:
        self.rows = 0
        self._total_rows = total_rows
        self._started = time.monotonic()
        self._logged = self._started

    def add(self, rows: int) -> None:
        self.rows += rows
        now = time.monotonic()
        if now - self._logged >= _SECONDS_BETWEEN_LOGS and 0 < self.rows < self._total_rows:
            self._logged = now
            minutes = (now - self._started) * (self._total_rows / self.rows - 1) / 60
            log.info("Explained %s rows. About %s minutes are left.", f"{self.rows:,}", f"{minutes:,.1f}")
