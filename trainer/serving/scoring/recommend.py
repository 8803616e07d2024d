"""`jagline recommend`: each user's best items from a log, in bounded memory."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.events.interactions import Interactions, read_interactions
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
from jagline.trainer.workloads.stored import open_model

if TYPE_CHECKING:
    from torch import Tensor

    from jagline.trainer.retrieval.lists import Candidates
    from jagline.trainer.retrieval.model import ItemModel
    from jagline.trainer.retrieval.reasons import Reasons
    from jagline.trainer.retrieval.rules import ItemRules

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
    """Each user's best items. Under torchrun, the ranks share the users out, each on its own device.

    Args:
        model: A run, a bundle or a publication that was trained on a log.
        events: The log with the users' histories.
        top_k: Items per user.
        out: The file to write. Without it, rank 0 returns the table.
        rerank: A run or a bundle trained on prepared rows, which picks the `top_k` from each user's `candidates`.
        candidates: Items per user for `rerank` to pick from; by default five times `top_k`.
        ranker_weight: The ranker's share of the blended score.
        keep_seen: Whether a user's own items may be recommended. None follows the model's `events.exclude_seen`.
        allowed: The only items to recommend, as a list, a column or a table.
        where: By column of the items: a value, a list of values, or a mapping with `min`, `max` or `not`.
        exclude: Items not to recommend, given as `allowed` is.
        max_per: By column of the items, how many of a list may share a value.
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
        >>> top = recommend("runs/shop", "log.parquet", top_k=5)
    """
    if top_k < 1:
        raise UserError(f"--top-k must be 1 or more, not {top_k}.")
    if events is None and (out or user_vectors or rerank or not (item_vectors or nearest_items)):
        raise UserError("Name the log whose users get recommendations, with --events.")
    if candidates is not None and (rerank is None or candidates < top_k):
        raise UserError(f"--candidates needs --rerank, and must be at least --top-k ({top_k}).")
    if ranker_weight is not None and (rerank is None or not 0 <= ranker_weight <= 1):
        raise UserError("--ranker-weight needs --rerank, and must lie between 0 and 1.")
    if reasons and rerank is not None:
        raise UserError("--reasons explains the model's own lists, which --rerank would reorder. Give one of the two.")
    stored = open_model(model, overrides, allow_custom_head)
    stored.workload.require(NextItem, model)
    config = stored.config
    inputs = stored.inputs
    log = None
    if events is not None:
        events = on_all_ranks(events, config)
        log = open_log(events, config, LogRules.stored_in(stored.trained_config), config.events.user_features or [])
        if log.user in _OUTPUT_COLUMNS or (reasons and log.user == "reasons"):
            raise UserError(f"The user column cannot be called {log.user!r}, as the recommendations are. Rename it.")
        inputs.append(log.source)

    from jagline.trainer.retrieval.model import ItemModel
    from jagline.trainer.retrieval.rules import ItemRules
    from jagline.trainer.serving.scoring import rerank as reranking
    from jagline.trainer.serving.scoring.item_files import ItemFiles

    world = stored.world()
    loaded = stored.load(ItemModel, world.device)
    if log:
        check_has_order(loaded.encoder.traits, log)
    keep_seen = not config.events.exclude_seen if keep_seen is None else keep_seen
    files = ItemFiles(config, loaded)
    if items is not None:
        files.update_items(items)
    rules = ItemRules.of(loaded.inventory, files.allowed_rows(allowed), where, files.listed(exclude), max_per)
    inputs += files.sources
    if rerank is not None:
        ranker, read = reranking.load_ranker(location(rerank), world.device, allow_custom_head)
        inputs += read
    if user_vectors or item_vectors:
        loaded.pipeline.source.item_vectors()  # refuses a source that has none, before anything is written
    _check_outputs([out, nearest_items], [user_vectors, item_vectors], inputs)
    if item_vectors and world.is_rank_zero:
        write_table(location(item_vectors), _item_vectors(loaded))
    if nearest_items and world.is_rank_zero:
        write_table(location(nearest_items), _nearest_items(loaded, top_k, rules))
    if log is None:
        return None

    with shared_scratch(world, location(out) if out and world.size > 1 else None) as scratch:
        (scratch / "lists").mkdir(exist_ok=True)
        spools = [scratch / "lists" / f"{rank}.arrow" for rank in range(world.size)]
        with read_interactions([log], scratch, world, config.events.memory, items_needed=False) as interactions:
            retrieved = top_k if rerank is None else candidates or _CANDIDATES_PER_ITEM * top_k
            tables = _user_lists(loaded, interactions, retrieved, rules, keep_seen, bool(user_vectors), reasons)
            if rerank is not None:
                folder = scratch / f"rerank-{world.rank}"
                tables = reranking.rerank(tables, ranker, log, top_k, folder, config.events.memory, ranker_weight)
            _spool(tables, spools[world.rank])
        world.share(scratch / "lists")
        if not world.is_rank_zero:
            return None
        if user_vectors:
            write_table(location(user_vectors), _spooled(spools, [log.user, "vector"]))
        lists = _spooled(spools, [log.user, "items", "scores", *(["reasons"] if reasons else [])])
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


def _user_lists(
    model: "ItemModel",
    interactions: Interactions,
    top_k: int,
    rules: "ItemRules",
    keep_seen: bool,
    with_vectors: bool,
    with_reasons: bool,
) -> Iterator[pa.Table]:
    """The lists of this rank's users. The first table has no rows, so that there is always one to give the schema."""
    from jagline.batches.events.encoder import examples_for
    from jagline.trainer.retrieval.pipeline import users_at_once

    log = interactions.log
    ids = model.inventory.all_ids()
    features = model.encoder.user_columns
    encoder = model.encoder
    rate = interactions.clock_rate() if encoder.traits.reads_times else None
    examples = examples_for(encoder.config, encoder.traits, features, rate)

    def lists(users: pa.Array, columns: dict[str, pa.Array]) -> pa.Table:
        queries = model.queries(columns)
        table = {log.user: users.cast(log.source.schema.field(log.user).type)}
        found = model.lists(queries, top_k, rules, keep_seen)
        table |= _as_columns(ids, found)
        if with_reasons:
            table["reasons"] = _as_reasons(ids, found, model.reasons(queries, found))
        if with_vectors:
            table["vector"] = _as_lists(model.pipeline.source.user_vectors(queries))
        return pa.table(table)

    yield lists(pa.nulls(0), dict.fromkeys(model.encoder.columns(), pa.nulls(0)))
    size = users_at_once(min(top_k, len(ids)))
    for histories in interactions.histories_in_order(['"user"', *(f"x{index}" for index in range(len(features)))]):
        users = histories.events["user"].take(histories.starts + histories.lengths - 1)
        columns = examples.queries(histories, histories.lengths)
        for start in range(0, len(users), size):
            yield lists(users.slice(start, size), {name: array.slice(start, size) for name, array in columns.items()})


def _spool(tables: Iterable[pa.Table], path: Path) -> None:
    with ExitStack() as stack:
        writer = None
        for table in tables:
            writer = writer or stack.enter_context(pa.ipc.new_stream(path, table.schema))
            writer.write_table(table)


def _spooled(paths: list[Path], columns: list[str]) -> Iterator[pa.Table]:
    """These columns of the ranks' lists, in order. Where there is no user, it gives one empty table."""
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
    for rows in _parts(len(vectors), vectors.shape[1]):
        ids = model.catalogue.items.take(rows)
        yield pa.table({model.inventory.item_column: ids, "vector": _as_lists(vectors[rows[0] : rows[-1] + 1])})


def _nearest_items(model: "ItemModel", top_k: int, rules: "ItemRules") -> Iterator[pa.Table]:
    ids = model.inventory.all_ids()
    for rows in _parts(len(ids), min(top_k, len(ids))):
        lists = _as_columns(ids, model.similar_lists(rows, top_k, rules))
        yield pa.table({model.inventory.item_column: ids.take(rows), **lists})


def _parts(items: int, values_per_item: int) -> Iterator[np.ndarray]:
    """The rows of so many items, a few at a time."""
    from jagline.trainer.retrieval.pipeline import users_at_once

    size = users_at_once(values_per_item)
    return (np.arange(start, min(start + size, items)) for start in range(0, items, size))


def _as_columns(ids: pa.Array, found: "Candidates") -> dict[str, pa.Array]:
    lists = found.lists()
    return {
        "items": pa.LargeListArray.from_arrays(lists.offsets, ids.take(lists.items)),
        "scores": pa.LargeListArray.from_arrays(lists.offsets, found.scores[found.items >= 0]),
    }


def _as_reasons(ids: pa.Array, found: "Candidates", reasons: "Reasons") -> pa.Array:
    sources, past = (part[found.items >= 0] for part in reasons)
    fields = [pa.array(sources, pa.string()), ids.take(pa.array(past, mask=past < 0))]
    return pa.LargeListArray.from_arrays(found.lists().offsets, pa.StructArray.from_arrays(fields, ["source", "item"]))


def _as_lists(vectors: "Tensor") -> pa.Array:
    matrix = vectors.cpu().numpy()
    return pa.LargeListArray.from_arrays(offsets_of(np.full(len(matrix), matrix.shape[1])), matrix.ravel())
