"""`recommend --rerank`: a ranker reorders retrieved items, from the features that `prepare` gave it to learn from."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import list_parts, offsets_of, ranges
from jagline.batches.events.log import EventLog
from jagline.batches.events.ranking.latest import LatestRows, latest_rows, ranking_log
from jagline.batches.features.encoder import Encoder
from jagline.configs.common.errors import UserError
from jagline.configs.prepare import FORMAT
from jagline.trainer.evaluation.stored_run import StoredRun
from jagline.trainer.runs.inputs import PathLike, open_rows
from jagline.trainer.runtime.machine import usable_cores
from jagline.trainer.tasks.registry import Tasks

_USERS_PER_SCAN = 1 << 14  # the log's copy is searched once for each such group
_SCORED_ROWS = 1 << 15


class Ranker:
    """A run or a bundle that was trained on prepared rows. A run's tables are loaded when first needed."""

    def __init__(self, path: PathLike, allow_custom_head: bool = False) -> None:
        self.score: Callable[[pa.Table], np.ndarray]  # [rows, scores]
        self.encoder: Encoder
        if Path(path, "run.json").is_file():
            self._run = StoredRun(path, ())
            self.encoder, self.score = self._run.encoder, self._run_scores
            self._loaded = self._side_tables = None
        else:
            from jagline.trainer.serving.predictor import Predictor

            predictor = Predictor.load(path, allow_custom_head)
            self.encoder, self.score = predictor.encoder, lambda rows: predictor.score(predictor.read(rows))
        version = self.encoder.config.prepare.format
        if version is None:
            raise UserError(
                f"{path} cannot rerank, as its rows did not come from `jagline prepare`. Train a ranker with the "
                "config.yaml that `prepare` writes."
            )
        if version > FORMAT:
            raise UserError(f"The rows of {path} were prepared by a newer jagline. Upgrade jagline to rerank with it.")
        if (first := Tasks(self.encoder.config)[0]).width > 1:
            raise UserError(f"{path} cannot rerank, as its first task, {first.name!r}, has several scores.")

    def _run_scores(self, rows: pa.Table) -> np.ndarray:
        source = self._side_tables = open_rows(rows, self.encoder.config, self._side_tables, every_row=True)
        self._loaded = self._loaded or self._run.load()
        if (scores := self._loaded.scores(source)) is None:
            raise UserError("Reranking with a run takes one process. Start it without torchrun, or export the ranker.")
        return scores


def rerank(
    tables: Iterable[pa.Table],
    ranker: Ranker | PathLike,
    log: EventLog,
    top_k: int,
    *,
    memory: int | None = None,
    scratch: Path | None = None,
    allow_custom_head: bool = False,
) -> Iterator[pa.Table]:
    """Each row's best `top_k` of its `items`, with the ranker's `scores`. Items that tie keep their order.

    `tables` have the log's user column first. The log is copied into a temporary folder, in `scratch` if given.
    """
    ranker = ranker if isinstance(ranker, Ranker) else Ranker(ranker, allow_custom_head)
    settings = ranker.encoder.config.prepare
    checked = ranking_log(log, settings, ranker.encoder.columns())  # before the first table is asked for

    def reranked() -> Iterator[pa.Table]:
        with (
            tempfile.TemporaryDirectory(prefix=".jagline-rerank-", dir=scratch) as folder,
            latest_rows(checked, settings, Path(folder), memory, usable_cores()) as latest,
        ):
            for table in _regrouped(tables):
                yield _reordered(table, ranker, latest, top_k)

    return reranked()


def _regrouped(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    waiting: list[pa.Table] = []
    for table in tables:
        for start in range(0, max(len(table), 1), _USERS_PER_SCAN):
            waiting.append(table.slice(start, _USERS_PER_SCAN))
            if sum(map(len, waiting)) >= _USERS_PER_SCAN:
                yield pa.concat_tables(waiting)
                waiting = []
    if waiting:
        yield pa.concat_tables(waiting)


def _reordered(table: pa.Table, ranker: Ranker, latest: LatestRows, top_k: int) -> pa.Table:
    entries, starts, lengths = list_parts(table["items"].combine_chunks())
    if not lengths.any():
        return table
    items, owners = entries.take(ranges(starts, lengths)), np.repeat(np.arange(len(table)), lengths)
    rows = latest.rows(table.column(0).combine_chunks(), owners, items, _SCORED_ROWS)
    scores = np.concatenate([ranker.score(chunk)[:, 0] for chunk in rows])
    kept = np.minimum(lengths, top_k)
    best = np.lexsort((-scores, owners))[ranges(offsets_of(lengths)[:-1], kept)]
    for name, values in (("items", items.take(best)), ("scores", pa.array(scores[best]))):
        field = table.schema.field(name)
        lists = pa.LargeListArray.from_arrays(offsets_of(kept), values).cast(field.type)
        table = table.set_column(table.schema.get_field_index(name), field, lists)
    return table
