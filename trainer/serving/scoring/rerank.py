"""`recommend --rerank`: a ranker reorders retrieved items, from the features that `prepare` gave it to learn from."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import list_parts, offsets_of, ranges
from jagline.batches.events.log import EventLog
from jagline.batches.events.ranking.latest import LatestRows, latest_rows, ranking_log
from jagline.configs.common.errors import UserError
from jagline.configs.prepare import FORMAT
from jagline.configs.run import RunConfig
from jagline.trainer.bundles.bundle import MANIFEST
from jagline.trainer.bundles.writing import write_bundle
from jagline.trainer.runs.folder import Checkpoint, RunFolder
from jagline.trainer.runs.inputs import open_side_tables
from jagline.trainer.runtime.machine import usable_cores
from jagline.trainer.serving.scoring.predictor import Predictor

_USERS_PER_SCAN = 1 << 14  # the log's copy is searched once for each such group
_SCORED_ROWS = 1 << 15
# A ranker on sampled negatives answers the same question as retrieval, and seldom better, but the two together do.
_ENSEMBLE_WEIGHT = 0.25
_CERTAIN = 1e-15


def load_ranker(path: Path, scratch: Path, allow_custom_head: bool = False) -> tuple[Predictor, list[Checkpoint]]:
    """A run scores through a bundle of its best model, written in `scratch`. Also gives what the run has read."""
    if (path / MANIFEST).is_file():
        ranker, inputs = Predictor.load(path, allow_custom_head), []
    else:
        run = RunFolder(path)
        _check_prepared(path, (checkpoint := run.best()).config)
        run.check_head_is_outside(checkpoint.config)
        bundle = write_bundle(checkpoint, scratch / "ranker", open_side_tables(checkpoint.config))
        ranker, inputs = Predictor(bundle, allow_custom_head=True), [checkpoint]
    _check_prepared(path, ranker.encoder.config)
    if (first := ranker.dense.tasks[0]).width > 1:
        raise UserError(f"{path} cannot rerank, as its first task, {first.name!r}, has several scores.")
    return ranker, inputs


def _check_prepared(path: Path, config: RunConfig) -> None:
    if config.prepare.format is None:
        raise UserError(
            f"{path} cannot rerank, as its rows did not come from `jagline prepare`. Train a ranker with the "
            "config.yaml that `prepare` writes."
        )
    if config.prepare.format > FORMAT:
        raise UserError(f"The rows of {path} were prepared by a newer jagline. Upgrade jagline to rerank with it.")


def rerank(
    tables: Iterable[pa.Table],
    ranker: Predictor,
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
        (folder := scratch / "rerank").mkdir(exist_ok=True)
        with latest_rows(checked, settings, folder, memory, usable_cores()) as latest:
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


def _reordered(table: pa.Table, ranker: Predictor, latest: LatestRows, top_k: int, weight: float) -> pa.Table:
    entries, starts, lengths = list_parts(table["items"].combine_chunks())
    if not lengths.any():
        return table
    items, owners = entries.take(ranges(starts, lengths)), np.repeat(np.arange(len(table)), lengths)
    rows = latest.rows(table.column(0).combine_chunks(), owners, items, _SCORED_ROWS)
    scores = np.concatenate([ranker.score(ranker.read(chunk))[:, 0] for chunk in rows])
    if weight < 1:
        if ranker.dense.tasks[0].score_kind == "probability":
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
