"""`jagline recommend`: finds the best items for each user of a log, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.events.interactions import Interactions, read_interactions
from jagline.batches.events.log import EventLog
from jagline.batches.events.opening import LogRules, open_log
from jagline.batches.events.traits import check_has_order
from jagline.configs.common.errors import UserError
from jagline.configs.loading import Overrides
from jagline.trainer.runs.inputs import Data, PathLike, on_all_ranks
from jagline.trainer.runs.outputs import Input
from jagline.trainer.runs.shared_scratch import shared_scratch
from jagline.trainer.runs.table_files import check_table, write_table
from jagline.trainer.storage.locations import location
from jagline.trainer.workloads.next_item.workload import NextItem
from jagline.trainer.workloads.stored import StoredModel, open_model

if TYPE_CHECKING:
    from torch import Tensor

    from jagline.trainer.retrieval.lists import Candidates
    from jagline.trainer.retrieval.model import ItemModel
    from jagline.trainer.retrieval.reasons import Reasons
    from jagline.trainer.retrieval.rules import ItemRules
    from jagline.trainer.runtime.distributed import World

_CANDIDATES_PER_ITEM = 5
_OUTPUT_COLUMNS = ("items", "scores", "vector")

# Takes the retrieved lists and a `scratch` folder, and returns the reordered lists.
_Reranker = Callable[..., Iterator[pa.Table]]


@dataclass(frozen=True)
class _ListOptions:
    """What to compute for each user."""

    length: int
    rules: "ItemRules"
    keep_seen: bool
    with_vectors: bool
    with_reasons: bool


def recommend(
    model: PathLike,
    events: Data = None,
    top_k: int = 10,
    out: PathLike | None = None,
    *,
    rerank: PathLike | None = None,
    candidates: int | None = None,
    ranker_weight: float | None = None,
    keep_seen: bool | None = None,
    allowed: Data = None,
    where: Mapping[str, Any] | None = None,
    exclude: Data = None,
    max_per: Mapping[str, int] | None = None,
    items: Data = None,
    reasons: bool = False,
    user_vectors: PathLike | None = None,
    item_vectors: PathLike | None = None,
    nearest_items: PathLike | None = None,
    overrides: Overrides = (),
    allow_custom_head: bool = False,
) -> pa.Table | None:
    """Finds the best items for each user of a log.

    Under torchrun, the users are divided among the ranks, each of which works on its own device.

    Args:
        model: A run, a bundle, or a folder that training publishes to. It must have been trained on a log.
        events: The log with the users' histories. It may be left out if only `item_vectors` or `nearest_items` is
            wanted.
        top_k: How many items each user gets.
        out: The file to write. Without it, rank 0 returns the table.
        rerank: A run or a bundle trained on prepared rows, which picks the `top_k` from each user's `candidates`.
        candidates: How many items of each user `rerank` picks from. By default it is five times `top_k`.
        ranker_weight: The ranker's share of the blended score, from 0 to 1.
        keep_seen: Whether a user's own items may be recommended. None follows the model's `events.exclude_seen`.
        allowed: The only items to recommend, as a list, a column or a table.
        where: Maps a column of the items to the value that it must have, to a list of such values, or to a mapping
            with `min`, `max` or `not`.
        exclude: Items not to recommend, given as `allowed` is.
        max_per: Maps a column of the items to how many items of a list may share a value in it.
        items: A table that adds items or changes their columns, such as today's stock.
        reasons: Whether to add `reasons`, with the `source` and the past `item` that did most for each item.
        user_vectors: A file for each user's vector.
        item_vectors: A file for each item's vector.
        nearest_items: A file for each item's `top_k` most similar ones.
        overrides: Config keys, such as `events.user` for a log with other names, or `train.device`.
        allow_custom_head: Whether a bundle may import the classes of yours that it names.

    Returns:
        A row per user of `events`: the user, `items` (best first) and `scores`. None if it was written to `out`.

    Raises:
        UserError: For a wrong argument, model or log. No output is then written.

    Example:
        ```python
        import pandas as pd

        from jagline.trainer import recommend, train

        events = [(user, (user + step) % 20, step) for user in range(100) for step in range(8)]
        log = pd.DataFrame(events, columns=["user", "item", "time"])
        train({"model": {"name": "item_knn"}}, events=log, user="user", item="item", time="time", out="runs/top")
        print(recommend("runs/top", log, top_k=5, exclude=[0, 1]).slice(0, 3).to_pylist())
        ```
    """
    if top_k < 1:
        raise UserError(f"--top-k must be 1 or more, not {top_k}.")
    if events is None and (out or user_vectors or rerank or not (item_vectors or nearest_items)):
        raise UserError("Name the log whose users get recommendations, with --events.")
    _check_rerank_arguments(rerank is not None, top_k, candidates, ranker_weight, reasons)
    stored = open_model(model, overrides, allow_custom_head)
    stored.workload.require(NextItem, model)
    config = stored.config
    inputs = stored.inputs
    log = None
    if events is not None:
        log = _open_events(events, stored, reasons)
        inputs.append(log.source)

    # These import torch, which is slow, so the arguments have been checked first.
    from jagline.trainer.retrieval.model import ItemModel
    from jagline.trainer.retrieval.rules import ItemRules
    from jagline.trainer.serving.scoring import rerank as reranking
    from jagline.trainer.serving.scoring.item_files import ItemFiles

    world = stored.world()
    loaded = stored.load(ItemModel, world.device)
    if log:
        check_has_order(loaded.encoder.traits, log)
    files = ItemFiles(config, loaded)
    if items is not None:
        files.update_items(items)
    rules = ItemRules.of(loaded.inventory, files.allowed_rows(allowed), where, files.listed(exclude), max_per)
    inputs += files.sources
    if rerank is not None:
        ranker, ranker_inputs = reranking.load_ranker(location(rerank), world.device, allow_custom_head)
        inputs += ranker_inputs
    if user_vectors or item_vectors:
        loaded.pipeline.source.item_vectors()  # refuses a source that has none, before anything is written
    _check_outputs([out, nearest_items], [user_vectors, item_vectors], inputs)

    if item_vectors and world.is_rank_zero:
        write_table(location(item_vectors), _item_vectors(loaded))
    if nearest_items and world.is_rank_zero:
        write_table(location(nearest_items), _nearest_items(loaded, top_k, rules))
    if log is None:
        return None

    memory = config.events.memory
    length = top_k
    reranker = None
    if rerank is not None:
        length = candidates or _CANDIDATES_PER_ITEM * top_k
        reranker = partial(reranking.rerank, ranker=ranker, log=log, top_k=top_k, memory=memory, weight=ranker_weight)
    if keep_seen is None:
        keep_seen = not config.events.exclude_seen
    options = _ListOptions(length, rules, keep_seen, with_vectors=bool(user_vectors), with_reasons=reasons)
    with shared_scratch(world, location(out) if out and world.size > 1 else None) as scratch:
        rank_files = _compute_lists(loaded, log, options, reranker, world, scratch, memory)
        return _write_lists(rank_files, log.user, out, user_vectors, reasons) if world.is_rank_zero else None


def _check_rerank_arguments(
    reranks: bool, top_k: int, candidates: int | None, ranker_weight: float | None, reasons: bool
) -> None:
    if candidates is not None and (not reranks or candidates < top_k):
        raise UserError(f"--candidates needs --rerank, and must be at least --top-k ({top_k}).")
    if ranker_weight is not None and (not reranks or not 0 <= ranker_weight <= 1):
        raise UserError("--ranker-weight needs --rerank, and must lie between 0 and 1.")
    if reasons and reranks:
        raise UserError("--reasons explains the model's own lists, which --rerank would reorder. Give one of the two.")


def _open_events(events: Data, stored: StoredModel, with_reasons: bool) -> EventLog:
    """Opens the log under the rules by which the model read its training log."""
    config = stored.config
    rules = LogRules.stored_in(stored.trained_config)
    log = open_log(on_all_ranks(events, config), config, rules, config.events.user_features or [])
    if log.user in _OUTPUT_COLUMNS or (with_reasons and log.user == "reasons"):
        raise UserError(f"The user column cannot be called {log.user!r}, as the recommendations are. Rename it.")
    return log


def _compute_lists(
    model: "ItemModel",
    log: EventLog,
    options: _ListOptions,
    reranker: _Reranker | None,
    world: "World",
    scratch: Path,
    memory: int | None,
) -> list[Path]:
    """Has each rank write its users' lists to a file in `scratch`, and returns all ranks' files."""
    folder = scratch / "lists"
    folder.mkdir(exist_ok=True)
    rank_files = [folder / f"{rank}.arrow" for rank in range(world.size)]
    with read_interactions([log], scratch, world, memory, items_needed=False) as interactions:
        tables = _user_lists(model, interactions, options)
        if reranker is not None:
            tables = reranker(tables, scratch=scratch / f"rerank-{world.rank}")
        _write_stream(tables, rank_files[world.rank])
    world.share(folder)
    return rank_files


def _write_lists(
    rank_files: list[Path], user_column: str, out: PathLike | None, user_vectors: PathLike | None, with_reasons: bool
) -> pa.Table | None:
    """Joins the ranks' files into the outputs. Without `out`, returns the lists."""
    if user_vectors:
        write_table(location(user_vectors), _read_streams(rank_files, [user_column, "vector"]))
    columns = [user_column, "items", "scores"]
    if with_reasons:
        columns.append("reasons")
    lists = _read_streams(rank_files, columns)
    if out is None:
        return pa.concat_tables(lists)
    write_table(location(out), lists)
    return None


def _check_outputs(lists: list[PathLike | None], vectors: list[PathLike | None], inputs: list[Input]) -> None:
    paths = [location(path) for path in (*lists, *vectors) if path]
    if len({path.resolve() for path in paths}) < len(paths):
        raise UserError("Two outputs name the same file. Give each its own.")
    for path in filter(None, lists):
        check_table(location(path), inputs, "scores", "a file of recommendations")
    for path in filter(None, vectors):
        check_table(location(path), inputs, "vector", "a file of vectors")


def _user_lists(model: "ItemModel", interactions: Interactions, options: _ListOptions) -> Iterator[pa.Table]:
    """Yields the lists of this rank's users. An empty table comes first, so that even no users give a schema."""
    from jagline.batches.events.encoder import examples_for
    from jagline.trainer.retrieval.pipeline import users_at_once

    log = interactions.log
    ids = model.inventory.all_ids()
    encoder = model.encoder
    clock_rate = interactions.clock_rate() if encoder.traits.reads_times else None
    examples = examples_for(encoder.config, encoder.traits, encoder.user_columns, clock_rate)

    def lists_of(users: pa.Array, columns: dict[str, pa.Array]) -> pa.Table:
        queries = model.queries(columns)
        table = {log.user: users.cast(log.source.schema.field(log.user).type)}
        lists = model.lists(queries, options.length, options.rules, options.keep_seen)
        table |= _list_columns(ids, lists)
        if options.with_reasons:
            table["reasons"] = _reason_column(ids, lists, model.reasons(queries, lists))
        if options.with_vectors:
            table["vector"] = _vector_column(model.pipeline.source.user_vectors(queries))
        return pa.table(table)

    yield lists_of(pa.nulls(0), dict.fromkeys(encoder.columns(), pa.nulls(0)))
    batch_size = users_at_once(min(options.length, len(ids)))
    # The database's copy of the log calls the users' features x0, x1 and so on.
    feature_columns = [f"x{index}" for index in range(len(encoder.user_columns))]
    for histories in interactions.histories_in_order(['"user"', *feature_columns]):
        last_events = histories.starts + histories.lengths - 1
        users = histories.events["user"].take(last_events)
        columns = examples.queries(histories, histories.lengths)
        for start in range(0, len(users), batch_size):
            batch = {name: array.slice(start, batch_size) for name, array in columns.items()}
            yield lists_of(users.slice(start, batch_size), batch)


def _write_stream(tables: Iterable[pa.Table], path: Path) -> None:
    with ExitStack() as stack:
        writer = None
        for table in tables:
            writer = writer or stack.enter_context(pa.ipc.new_stream(path, table.schema))
            writer.write_table(table)


def _read_streams(paths: list[Path], columns: list[str]) -> Iterator[pa.Table]:
    """Yields these columns of the files' tables, in order. If they have no rows, it yields one empty table."""
    any_rows = False
    for path in paths:
        with pa.OSFile(str(path)) as file:
            reader = pa.ipc.open_stream(file)
            for batch in filter(len, reader):
                any_rows = True
                yield pa.table(batch.select(columns))
    if not any_rows:
        yield reader.schema.empty_table().select(columns)


def _item_vectors(model: "ItemModel") -> Iterator[pa.Table]:
    vectors = model.pipeline.source.item_vectors()
    for rows in _item_batches(len(vectors), vectors.shape[1]):
        ids = model.catalogue.items.take(rows)
        yield pa.table({model.inventory.item_column: ids, "vector": _vector_column(vectors[rows[0] : rows[-1] + 1])})


def _nearest_items(model: "ItemModel", top_k: int, rules: "ItemRules") -> Iterator[pa.Table]:
    ids = model.inventory.all_ids()
    for rows in _item_batches(len(ids), min(top_k, len(ids))):
        lists = _list_columns(ids, model.similar_lists(rows, top_k, rules))
        yield pa.table({model.inventory.item_column: ids.take(rows), **lists})


def _item_batches(items: int, values_per_item: int) -> Iterator[np.ndarray]:
    """Yields the row numbers of all items, in batches that fit in memory."""
    from jagline.trainer.retrieval.pipeline import users_at_once

    size = users_at_once(values_per_item)
    return (np.arange(start, min(start + size, items)) for start in range(0, items, size))


def _list_columns(ids: pa.Array, candidates: "Candidates") -> dict[str, pa.Array]:
    lists = candidates.lists()
    return {
        "items": pa.LargeListArray.from_arrays(lists.offsets, ids.take(lists.items)),
        "scores": pa.LargeListArray.from_arrays(lists.offsets, candidates.scores[candidates.items >= 0]),
    }


def _reason_column(ids: pa.Array, candidates: "Candidates", reasons: "Reasons") -> pa.Array:
    is_filled = candidates.items >= 0
    past_rows = reasons.items[is_filled]
    sources = pa.array(reasons.sources[is_filled], pa.string())
    past_items = ids.take(pa.array(past_rows, mask=past_rows < 0))
    entries = pa.StructArray.from_arrays([sources, past_items], ["source", "item"])
    return pa.LargeListArray.from_arrays(candidates.lists().offsets, entries)


def _vector_column(vectors: "Tensor") -> pa.Array:
    matrix = vectors.cpu().numpy()
    return pa.LargeListArray.from_arrays(offsets_of(np.full(len(matrix), matrix.shape[1])), matrix.ravel())
