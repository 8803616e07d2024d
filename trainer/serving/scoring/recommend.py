"""`jagline recommend`: each user's best items from a log, in bounded memory."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.events.examples import HISTORY
from jagline.batches.events.histories import histories
from jagline.batches.events.log import EventLog, database
from jagline.batches.sources.base import Source
from jagline.batches.sources.contract import converted
from jagline.batches.sources.objects import is_table
from jagline.configs.common.errors import UserError
from jagline.configs.loading import Overrides, load_config
from jagline.configs.run import RunConfig
from jagline.trainer.bundles.bundle import MANIFEST
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.inputs import Data, PathLike
from jagline.trainer.runs.resume import check_keys_may_change
from jagline.trainer.runs.table_files import check_table, write_table
from jagline.trainer.runtime.console import configure_logging
from jagline.trainer.runtime.machine import usable_cores
from jagline.trainer.workloads.next_item.inputs import open_log

if TYPE_CHECKING:
    from jagline.trainer.serving.scoring.recommender import Recommender

_FREE_KEYS = ("events.user", "events.item", "events.time", "events.memory", "data.text.*")
_ITEM_ROWS = 1 << 13
_CANDIDATES_PER_ITEM = 5
_OUTPUT_COLUMNS = ("items", "scores", "vector")


def recommend(
    model: PathLike,
    events: Data = None,
    top_k: int = 10,
    out: PathLike | None = None,
    *,
    rerank: PathLike | None = None,
    candidates: int | None = None,
    ranker_weight: float | None = None,
    keep_seen: bool = False,
    allowed: Data = None,
    user_vectors: PathLike | None = None,
    item_vectors: PathLike | None = None,
    nearest_items: PathLike | None = None,
    overrides: Overrides = (),
    allow_custom_head: bool = False,
) -> pa.Table | None:
    """A row per user of `events`: the user, `items` (best first) and `scores`. Written to `out`, or else returned.

    `model` is a run or a bundle, and `allowed` a table or a list of the only items to recommend. The last three paths
    get each user's vector, each item's, and each item's `top_k` nearest. `rerank` is a run or a bundle trained on
    prepared rows, which picks the `top_k` from each user's best `candidates`, with `ranker_weight` of the say.
    """
    configure_logging()
    if top_k < 1:
        raise UserError(f"--top-k must be 1 or more, not {top_k}.")
    if events is None and (out or user_vectors or not (item_vectors or nearest_items)):
        raise UserError("Name the log whose users get recommendations, with --events.")
    if candidates is not None and (rerank is None or candidates < top_k):
        raise UserError(f"--candidates needs --rerank, and must be at least --top-k ({top_k}).")
    if ranker_weight is not None and (rerank is None or not 0 <= ranker_weight <= 1):
        raise UserError("--ranker-weight needs --rerank, and must lie between 0 and 1.")
    if rerank is not None and events is None:
        raise UserError("--rerank needs the log, from which it builds the ranker's features. Name it with --events.")
    if os.environ.get("RANK", "0") != "0":
        return None
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jagline-recommend-")))
        recommender, inputs = _load(Path(model), scratch, allow_custom_head)
        config = load_config(recommender.encoder.config, overrides)
        check_keys_may_change(recommender.encoder.config, config, _FREE_KEYS)
        log = None if events is None else _open(events, config, recommender)
        rows, listed = (None, None) if allowed is None else _allowed_rows(allowed, config, recommender)
        if rerank is not None:
            from jagline.trainer.serving.scoring import rerank as reranking

            ranker, read = reranking.load_ranker(Path(rerank), scratch, allow_custom_head)
            inputs += read
        outputs = {"scores": [out, nearest_items], "vector": [user_vectors, item_vectors]}
        _check_outputs(outputs, [*inputs, *filter(None, [log and log.source, listed])])
        if item_vectors:
            write_table(Path(item_vectors), _item_tables(recommender, None))
        if nearest_items:
            write_table(Path(nearest_items), _item_tables(recommender, top_k))
        if log is None:
            return None
        retrieved = top_k if rerank is None else candidates or _CANDIDATES_PER_ITEM * top_k
        tables = _user_tables(recommender, log, config, scratch, retrieved, keep_seen, rows)
        if user_vectors:
            tables = _spooling_vectors(tables, scratch / "vectors.parquet", Path(user_vectors))
        tables = (table.drop_columns("vector") for table in tables)
        if rerank is not None:
            tables = reranking.rerank(tables, ranker, log, top_k, scratch, config.events.memory, ranker_weight)
        if out is None:
            return pa.concat_tables(tables)
        write_table(Path(out), tables)
        return None


def _load(model: Path, scratch: Path, allow_custom_head: bool) -> tuple["Recommender", list]:
    """A run recommends through a bundle of its best model, searched exactly. Also gives what the run has read."""
    checkpoint = None if (model / MANIFEST).is_file() else RunFolder(model).best()
    if checkpoint and not checkpoint.config.events.enabled:
        raise UserError(f"{model} scores rows, and retrieves no items. Train on a log, with --events.")
    from jagline.trainer.bundles.writing import write_bundle
    from jagline.trainer.serving.scoring.recommender import Recommender

    if checkpoint is None:
        return Recommender.load(model, allow_custom_head), []
    RunFolder(model).check_head_is_outside(checkpoint.config)
    return Recommender(write_bundle(checkpoint, scratch / "bundle"), allow_custom_head=True, exact=True), [checkpoint]


def _open(events: Data, config: RunConfig, recommender: "Recommender") -> EventLog:
    log = EventLog(open_log(events, config), config.events, recommender.encoder.user_columns)
    if log.user in _OUTPUT_COLUMNS:
        raise UserError(f"The user column cannot be called {log.user!r}, as the recommendations are. Rename it.")
    return log


def _allowed_rows(allowed: Data, config: RunConfig, recommender: "Recommender") -> tuple[np.ndarray, Source | None]:
    source = None
    if isinstance(allowed, list | tuple | set | np.ndarray) and not is_table(allowed):
        keys = recommender.item_keys(list(allowed))
    else:
        source = open_log(allowed, config)
        column = source.schema.names[0] if len(source.schema) == 1 else source.require(str(config.events.item))
        chunks = (chunk for group in source.row_groups for chunk in source.read(group, [column], 1 << 16))
        parts = [canonical_keys(chunk.column(0).drop_null())[0] for chunk in chunks]
        keys = np.concatenate([np.zeros(0, np.uint64), *parts])
    if not ((rows := recommender.catalogue.rows_of(keys)) >= 0).any():
        raise UserError("None of the allowed items is among the model's. List them as the training log writes them.")
    return rows, source


def _check_outputs(outputs: dict[str, list[PathLike | None]], inputs: list) -> None:
    paths = [(Path(path), column) for column, own in outputs.items() for path in own if path]
    if len({path.resolve() for path, _ in paths}) < len(paths):
        raise UserError("Two outputs name the same file. Give each its own.")
    for path, column in paths:
        check_table(path, inputs, column, "a file of recommendations" if column == "scores" else "a file of vectors")


def _user_tables(
    recommender: "Recommender",
    log: EventLog,
    config: RunConfig,
    scratch: Path,
    top_k: int,
    keep_seen: bool,
    allowed: np.ndarray | None,
) -> Iterator[pa.Table]:
    """At least one."""
    log.copy_to(copy := scratch / "log.parquet", items_needed=False)
    features, kind = recommender.encoder.user_columns, log.source.schema.field(log.user).type

    def table(users: pa.Array, columns: dict[str, pa.Array]) -> pa.Table:
        found = recommender.recommend_all(columns, top_k, keep_seen, allowed)
        vectors = _as_lists(found.user_vectors)
        return pa.table({log.user: users.cast(kind), "items": found.items, "scores": found.scores, "vector": vectors})

    if not log.source.rows:
        yield table(pa.nulls(0), dict.fromkeys([HISTORY, *features], pa.nulls(0)))
    with database([copy], scratch / "spill", config.events.memory, usable_cores()) as connection:
        for users in histories(connection, ['"user"', *(f"x{index}" for index in range(len(features)))]):
            last = users.events.take(users.starts + users.lengths - 1)
            own = {
                name: converted(last[f"x{n}"], name, recommender.contract.rule(name)) for n, name in enumerate(features)
            }
            yield table(last["user"], {HISTORY: users.items(users.starts, users.lengths), **own})


def _spooling_vectors(tables: Iterator[pa.Table], spool: Path, out: Path) -> Iterator[pa.Table]:
    """The tables as they are. Once they have all passed, `out` has their users and vectors."""
    with ExitStack() as stack:
        writer = None
        for table in tables:
            vectors = table.select([0, 3])
            writer = writer or stack.enter_context(pq.ParquetWriter(spool, vectors.schema))
            writer.write_table(vectors)
            yield table
    stored = pq.ParquetFile(spool)
    write_table(out, map(stored.read_row_group, range(stored.num_row_groups)))


def _item_tables(recommender: "Recommender", nearest: int | None) -> Iterator[pa.Table]:
    """Each item with its vector, or with its `nearest` items."""
    catalogue = recommender.catalogue
    for start in range(0, len(catalogue), _ITEM_ROWS):
        rows = np.arange(start, min(start + _ITEM_ROWS, len(catalogue)))
        if nearest is None:
            names, columns = ["vector"], [_as_lists(recommender.index.vectors[rows].numpy())]
        else:
            names, columns = ["items", "scores"], list(recommender.nearest_items(rows, nearest))
        yield pa.table([catalogue.items.take(rows), *columns], [catalogue.table.column_names[0], *names])


def _as_lists(matrix: np.ndarray) -> pa.Array:
    return pa.LargeListArray.from_arrays(offsets_of(np.full(len(matrix), matrix.shape[1])), matrix.ravel())
