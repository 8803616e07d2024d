"""Learns what a new item is worth, from known items that are seen as if they were new.

The known items fall into ten folds. A request is shown the fold of one of its targets as if that had just come out:
its items leave the history and the list, and are described by their content alone.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from jagline.batches.events.encoder import EventEncoder
from jagline.batches.keys.hashing import mix, uniform
from jagline.batches.loading.windows import WindowReader
from jagline.trainer.retrieval.candidates.item_to_item import counted_events
from jagline.trainer.retrieval.content.new_items import CONTEXT_ITEMS, Placement, ranker_features
from jagline.trainer.retrieval.content.source import ContentSource, Context
from jagline.trainer.retrieval.content.space import ContentSpace
from jagline.trainer.retrieval.lists import CANDIDATES, NO_ITEM, Allowed, EventLists, ItemLists
from jagline.trainer.retrieval.ranked import RankedSources
from jagline.trainer.retrieval.ranker import FEATURES, Ranker, as_column
from jagline.trainer.runtime.distributed import World
from jagline.trainer.workloads.next_item.ranker_training import MOST_HISTORY_EVENTS, on_every_rank, requests_of

_FOLDS = 10
_LARGEST_POOL = 4000  # beside the targets
# Of all requests, their histories' events, and the values of their rows.
_LIMITS = {"requests": 24_000, "events": MOST_HISTORY_EVENTS // 2, "values": 1 << 26}
_KEPT_MISSES = 0.25  # of the requests whose target is no candidate. They only tell how often that happens
_SALT = 23


class _Shown(NamedTuple):
    features: np.ndarray  # [requests, 1 + candidates, features]
    is_real: np.ndarray  # [requests, 1 + candidates], as is the next
    gains: np.ndarray


@dataclass
class NewItemRows:
    """The same on every rank. `table` is as `train_ranker` takes it."""

    table: pa.Table
    requests: int  # that were shown a fold
    hits: int  # of those, with the target among the candidates
    pool_share: float  # the chance that a request's target is new to its user, and among a given fold's items
    placement: Placement  # with all that needs no ranker

    def placement_with(self, files: dict[str, np.ndarray], device: torch.device) -> Placement:
        """Its offset makes the candidates' chances add up to the hits that they had."""
        ranker = Ranker(files, device)
        total = 0.0
        for rows in filter(len, self.table.to_batches()):
            logits = ranker(rows[FEATURES].flatten().to_numpy().reshape(1, len(rows), -1))[0].astype(np.float64)
            is_first = np.diff(rows["request"].to_numpy(), prepend=-1) != 0
            requests = np.cumsum(is_first) - 1
            weights = np.where(rows["gain"].to_numpy()[is_first] > 0, 1 / _KEPT_MISSES, 1)
            total += (np.exp(logits - logits[is_first][requests]) * weights[requests])[~is_first].sum()
        return replace(self.placement, ranker=files, offset=float(np.log(self.pool_share * self.hits / total)))


def new_item_rows(
    pipeline: RankedSources, known_items: np.ndarray, reader: WindowReader, world: World
) -> NewItemRows | None:
    """None if the items have no content. The pipeline's sources have seen only the `known_items`. All ranks call it."""
    encoder = reader.encoder
    assert isinstance(encoder, EventEncoder)
    space = ContentSpace(encoder, len(encoder.catalogue), pipeline.new_items.by_events)
    if not space.views or len(known_items) < _FOLDS:
        return None
    is_known = np.zeros(len(encoder.catalogue), bool)
    is_known[known_items] = True
    folds = _Folds(space, known_items)
    parts: list[pa.Table] = []
    found_at = np.zeros(CONTEXT_ITEMS)
    counts: Counter[str] = Counter()
    for queries, asked, targets, _ in requests_of(reader, world):
        lists = pipeline.top_k(queries, CONTEXT_ITEMS, pipeline.usual_rule(queries)).items
        asked = asked[queries.histories.lengths[asked] > 0]
        found_at += (targets.holds(asked[:, None], lists[asked]) / targets.lengths[asked, None]).sum(0)
        targets = targets.take(asked)
        listed = targets.items[targets.items != NO_ITEM]
        counts.update(
            requests=len(asked), on_known=int(is_known[listed].sum()), on_others=int((~is_known[listed]).sum())
        )
        counts["events"] += len(counted_events(queries.histories).items)
        targets = targets.filtered((targets.items != NO_ITEM) & is_known[targets.items])
        for shown in folds.shown(queries.histories.take(asked), lists[asked], targets):
            is_hit = shown.gains[:, 0] == 0
            numbers = (counts["shown"] + np.arange(len(is_hit))) * world.size + world.rank
            is_kept = shown.is_real & (is_hit | (uniform(numbers, _SALT) < _KEPT_MISSES))[:, None]
            columns = {"request": numbers[np.nonzero(is_kept)[0]], "gain": shown.gains[is_kept]}
            parts.append(pa.table(columns | {FEATURES: as_column(shown.features[is_kept])}))
            counts.update(
                shown=len(is_hit), hits=int(is_hit.sum()), values=int(is_kept.sum()) * shown.features.shape[2]
            )
        totals = _summed(counts, world)
        if any(totals[name] >= most for name, most in _LIMITS.items()):
            break
    totals = _summed(counts, world)
    requests = totals["requests"]
    if not totals["hits"]:
        return None
    top_chance, steepness = _power_law((np.sum(world.all_gather(found_at.tolist()), 0) + 1 / CONTEXT_ITEMS) / requests)
    unsold = (
        (totals["on_others"] + 1) / max(len(is_known) - len(known_items), 1) / (totals["on_known"] / len(known_items))
    )
    no_rows = {
        "request": np.zeros(0, np.int64),
        "gain": np.zeros(0, np.float32),
        FEATURES: as_column(np.zeros((0, 1), "f")),
    }
    return NewItemRows(
        on_every_rank(pa.concat_tables([pa.table(no_rows), *parts]), world),
        totals["shown"],
        totals["hits"],
        min(1 / _FOLDS, _LARGEST_POOL / len(known_items)) * totals["shown"] / requests,
        Placement(top_chance, steepness, unsold_share=float(min(unsold, 1))),
    )


def _summed(counts: Counter[str], world: World) -> Counter[str]:
    return sum(map(Counter, world.all_gather(dict(counts))), Counter[str]())


class _Folds:
    def __init__(self, space: ContentSpace, known_items: np.ndarray) -> None:
        self._space = space
        self._known_items = known_items
        self._sources: dict[int, ContentSource] = {}

    def shown(self, histories: EventLists, lists: np.ndarray, targets: ItemLists) -> Iterator[_Shown]:
        """The requests that have a target, a fold at a time."""
        users = np.flatnonzero(targets.lengths)
        # One of a basket's items stands for it, so that a large basket counts as one request.
        picks = mix(np.add.reduceat(targets.items, targets.offsets[users]).astype(np.uint64)) >> np.uint64(8)
        wanted = targets.items[targets.offsets[users] + picks.astype(np.int64) % targets.lengths[users]]
        for fold in np.unique(_fold_of(wanted)).tolist():
            in_fold = _fold_of(wanted) == fold
            history = histories.take(users[in_fold])
            history = history.filtered(_fold_of(history.items) != fold)
            listed = lists[users[in_fold]]
            context = Context.of(history, np.where(_fold_of(listed) == fold, NO_ITEM, listed))
            source = self._source(fold, wanted[in_fold])
            # An item that the user has had is no stand-in for one that nobody has had.
            had = histories.take(users[in_fold])
            candidates = source.best(context, CANDIDATES, Allowed(None, had)).items
            is_target = candidates == wanted[in_fold, None]
            is_fair = ~had.holds(np.arange(len(had)), wanted[in_fold])
            yield _Shown(
                ranker_features(source.likeness(context, candidates), history)[is_fair],
                np.pad(candidates != NO_ITEM, ((0, 0), (1, 0)), constant_values=True)[is_fair],
                np.concatenate([~is_target.any(1, keepdims=True), is_target], 1).astype(np.float32)[is_fair],
            )

    def _source(self, fold: int, targets: np.ndarray) -> ContentSource:
        """Over the fold's items or, if they are many, over a sample of them and these targets."""
        if fold not in self._sources:
            pool = self._known_items[_fold_of(self._known_items) == fold]
            self._sources[fold] = ContentSource(self._space, pool[:: -(-len(pool) // _LARGEST_POOL)])
        source = self._sources[fold]
        pool = np.union1d(source.pool, targets)
        return source if len(pool) == len(source.pool) else source.grown(pool)


def _fold_of(items: np.ndarray) -> np.ndarray:
    return np.asarray(mix(items.astype(np.uint64) + np.uint64(_SALT)) % np.uint64(_FOLDS)).astype(np.int64)


def _power_law(chances: np.ndarray) -> tuple[float, float]:
    """The likeliest `a` and `b` for chances of `a * rank ** -b`."""
    steepnesses = np.linspace(0.3, 2, 35)
    shapes = np.arange(1, len(chances) + 1) ** -steepnesses[:, None]
    best = int((np.log(shapes / shapes.sum(1, keepdims=True)) @ chances).argmax())
    return float(chances.sum() / shapes[best].sum()), float(steepnesses[best])
