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
# The default share of a ranker that was trained on sampled negatives. Such a ranker predicts the same thing as the
# retriever and seldom beats it, but a blend of the two does.
_ENSEMBLE_WEIGHT = 0.25
_SMALLEST_PROBABILITY = 1e-15  # keeps a logit finite


def load_ranker(path: Location, device: torch.device, allow_custom_head: bool = False) -> tuple[RowModel, list[Input]]:
    """Loads a ranker that was trained on prepared rows. Returns it, and the files that no output may replace."""
    stored = open_model(path, (), allow_custom_head)
    _check_prepared(path, stored.config)
    ranker = stored.load(RowModel, device)
    first = ranker.tasks[0]
    if first.width > 1:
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
    """Reorders each user's list, and keeps the best `top_k`. Items that tie keep their order.

    Args:
        tables: The retrieved lists: the log's user column first, and then `items` and `scores`.
        ranker: What `load_ranker` returned.
        log: The events from which the ranker's features are computed.
        top_k: How many items of each list to keep.
        scratch: A folder for working files.
        memory: The memory limit for reading the log, in bytes.
        weight: The ranker's share of the new score. At 1, the scores are the ranker's. Below that, they are a weighted
            mean of its logits and the old scores.

    Returns:
        The tables with new `items` and `scores`. They are computed as they are read.
    """
    settings = ranker.encoder.config.prepare
    if weight is None:
        weight = 1.0 if settings.task else _ENSEMBLE_WEIGHT
    # This lies outside the generator, so that a log without the ranker's columns is refused before any work is done.
    checked = ranking_log(log, settings, [column.name for column in ranker.columns])

    def reranked() -> Iterator[pa.Table]:
        scratch.mkdir(exist_ok=True)
        with latest_rows(checked, settings, scratch, Alone(), memory) as latest:
            for table in _regrouped(tables):
                yield _reordered(table, ranker, latest, top_k, weight)

    return reranked()


def _regrouped(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yields the same rows in tables of about `_USERS_PER_SCAN` users."""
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
    user_indices = np.repeat(np.arange(len(table)), lengths)
    rows = latest.rows(table.column(0).combine_chunks(), user_indices, items, _SCORED_ROWS)
    scores = np.concatenate([ranker.score(ranker.read(chunk))[:, 0] for chunk in rows])
    if weight < 1:
        if ranker.tasks[0].score_kind == "probability":
            probabilities = np.clip(scores, _SMALLEST_PROBABILITY, 1 - _SMALLEST_PROBABILITY)
            scores = np.log(probabilities / (1 - probabilities))
        retrieval_scores = table["scores"].combine_chunks().flatten().to_numpy()
        scores = weight * scores + (1 - weight) * retrieval_scores
    kept_lengths = np.minimum(lengths, top_k)
    by_user_and_score = np.lexsort((-scores, user_indices))
    best = by_user_and_score[ranges(offsets_of(lengths)[:-1], kept_lengths)]
    for name, values in (("items", items.take(best)), ("scores", pa.array(scores[best]))):
        field = table.schema.field(name)
        lists = pa.LargeListArray.from_arrays(offsets_of(kept_lengths), values).cast(field.type)
        table = table.set_column(table.schema.get_field_index(name), field, lists)
    return table
