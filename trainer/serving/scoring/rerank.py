"""`recommend --rerank`: a ranker reorders retrieved items, from the features that `prepare` gave it to learn from."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from jagline.batches.encode.arrays import list_parts, offsets_of, ranges
from jagline.batches.events.log import EventLog
from jagline.batches.events.ranking.latest import LatestRows, latest_rows, ranking_log
from jagline.configs.common.errors import UserError
from jagline.configs.common.store_path import Location
from jagline.configs.common.versions import check_format
from jagline.configs.prepare import FORMAT
from jagline.configs.run import RunConfig
from jagline.trainer.bundles.row_model import RowModel
from jagline.trainer.runs.outputs import Input
from jagline.trainer.runtime.alone import Alone
from jagline.trainer.workloads.stored import open_model

_USERS_PER_SCAN = 1 << 14  # the log's copy is searched once for each such group
_SCORED_ROWS = 1 << 15
# A ranker on sampled negatives answers the same question as retrieval, and seldom better, but the two together do.
_ENSEMBLE_WEIGHT = 0.25
_CERTAIN = 1e-15


def load_ranker(path: Location, device: torch.device, allow_custom_head: bool = False) -> tuple[RowModel, list[Input]]:
    """The ranker, and what it has read."""
    stored = open_model(path, (), allow_custom_head)
    _check_prepared(path, stored.config)
    ranker = stored.load(RowModel, device)
    if (first := ranker.tasks[0]).width > 1:
        raise UserError(f"{path} cannot rerank, as its first task, {first.name!r}, has several scores.")
    return ranker, stored.inputs


def _check_prepared(path: Location, config: RunConfig) -> None:
    if config.prepare.format is None:
        raise UserError(
            f"{path} cannot rerank, as its rows did not come from `jagline prepare`. Train a ranker with the "
            "config.yaml that `prepare` writes."
        )
    check_format(config.prepare.format, FORMAT, path)


def rerank(
    tables: Iterable[pa.Table],
    ranker: RowModel,
    log: EventLog,
    top_k: int,
    scratch: Path,
    memory: int | None = None,
    weight: float | None = None,
) -> Iterator[pa.Table]:
    """Each row's best `top_k` of its `items`, with new `scores`. Items that tie keep their order.

    Those are the ranker's at a `weight` of 1. Below it, they are a weighted mean of its logits and the old scores.
    `tables` have the log's user column first. `scratch` is a folder for working files.
    """
    settings = ranker.encoder.config.prepare
    if weight is None:
        weight = 1.0 if settings.task else _ENSEMBLE_WEIGHT
    checked = ranking_log(log, settings, [column.name for column in ranker.columns])  # before any work

    def reranked() -> Iterator[pa.Table]:
        scratch.mkdir(exist_ok=True)
        with latest_rows(checked, settings, scratch, Alone(), memory) as latest:
            for table in _regrouped(tables):
                yield _reordered(table, ranker, latest, top_k, weight)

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


def _reordered(table: pa.Table, ranker: RowModel, latest: LatestRows, top_k: int, weight: float) -> pa.Table:
    entries, starts, lengths = list_parts(table["items"].combine_chunks())
    if not lengths.any():
        return table
    items = entries.take(ranges(starts, lengths))
    owners = np.repeat(np.arange(len(table)), lengths)
    rows = latest.rows(table.column(0).combine_chunks(), owners, items, _SCORED_ROWS)
    scores = np.concatenate([ranker.score(ranker.read(chunk))[:, 0] for chunk in rows])
    if weight < 1:
        if ranker.tasks[0].score_kind == "probability":
            chances = np.clip(scores, _CERTAIN, 1 - _CERTAIN)
            scores = np.log(chances / (1 - chances))
        scores = weight * scores + (1 - weight) * table["scores"].combine_chunks().flatten().to_numpy()
    kept = np.minimum(lengths, top_k)
    best = np.lexsort((-scores, owners))[ranges(offsets_of(lengths)[:-1], kept)]
    for name, values in (("items", items.take(best)), ("scores", pa.array(scores[best]))):
        field = table.schema.field(name)
        lists = pa.LargeListArray.from_arrays(offsets_of(kept), values).cast(field.type)
        table = table.set_column(table.schema.get_field_index(name), field, lists)
    return table
