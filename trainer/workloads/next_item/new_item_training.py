"""Learns where new items belong in a list, by treating known items as if they were new.

The known items are divided into ten folds. For each request, the fold of one of its targets is treated as if it had
just come out: its items are removed from the history and the list, and are described by their content alone.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from jagline.batches.keys.hashing import mix, uniform
from jagline.batches.loading.windows import WindowReader
from jagline.trainer.retrieval.candidates.item_to_item import newest_events
from jagline.trainer.retrieval.content.new_items import CONTEXT_ITEMS, Placement, ranker_features
from jagline.trainer.retrieval.content.source import ContentSource, Context
from jagline.trainer.retrieval.content.space import ContentSpace
from jagline.trainer.retrieval.lists import CANDIDATES, NO_ITEM, Allowed, EventLists, ItemLists
from jagline.trainer.retrieval.ranked import RankedSources
from jagline.trainer.retrieval.ranker import FEATURES, Ranker, as_column
from jagline.trainer.runtime.distributed import World
from jagline.trainer.workloads.next_item.inputs import event_encoder
from jagline.trainer.workloads.next_item.ranker_training import MOST_HISTORY_EVENTS, all_gather_table, requests_of

_FOLDS = 10
_LARGEST_POOL = 4000  # a larger fold is sampled down to this many items, to which the targets are added
# Collecting stops at this many requests, events in their histories, or feature values in their rows.
_LIMITS = {"requests": 24_000, "events": MOST_HISTORY_EVENTS // 2, "values": 1 << 26}
# Only this share of the requests whose target is not among the candidates is kept. They show only how often that
# happens.
_KEPT_MISSES = 0.25
_SALT = 23


class _Simulated(NamedTuple):
    """Requests for which one fold is treated as new. Each one's first row stands for "none of these candidates"."""

    features: np.ndarray  # [requests, 1 + candidates, features]
    is_real: np.ndarray  # [requests, 1 + candidates]: False for padding
    gains: np.ndarray  # [requests, 1 + candidates]: 1 at the target, or in the first row if it is no candidate


@dataclass
class NewItemRows:
    """The training rows of the new-item ranker, which are the same on every rank."""

    table: pa.Table  # in the form that `train_ranker` takes
    requests: int  # the requests for which a fold was treated as new
    hits: int  # how many of them had their target among the candidates
    pool_share: float  # the chance that a request's target is new to its user, and lies in a given fold's pool
    placement: Placement  # complete but for the ranker and its offset

    def placement_with(self, files: dict[str, np.ndarray], device: torch.device) -> Placement:
        """Returns the placement with the trained ranker's `files`.

        Its offset is set so that the chances of all candidates add up to the number of hits that they really had.
        """
        ranker = Ranker(files, device)
        total_odds = 0.0
        for rows in filter(len, self.table.to_batches()):
            logits = ranker(rows[FEATURES].flatten().to_numpy().reshape(1, len(rows), -1))[0].astype(np.float64)
            is_first = np.diff(rows["request"].to_numpy(), prepend=-1) != 0
            requests = np.cumsum(is_first) - 1
            # Requests with no hit were sampled, so each of them stands for several.
            weights = np.where(rows["gain"].to_numpy()[is_first] > 0, 1 / _KEPT_MISSES, 1)
            total_odds += (np.exp(logits - logits[is_first][requests]) * weights[requests])[~is_first].sum()
        return replace(self.placement, ranker=files, offset=float(np.log(self.pool_share * self.hits / total_odds)))


def new_item_rows(
    pipeline: RankedSources, known_items: np.ndarray, reader: WindowReader, world: World
) -> NewItemRows | None:
    """Returns the new-item ranker's rows, or None if there is nothing to learn from. All ranks must call it.

    `known_items` are the items that the pipeline's sources have seen.
    """
    encoder = event_encoder(reader.encoder)
    space = ContentSpace(encoder, len(encoder.catalogue), pipeline.new_items.by_events)
    if not space.views or len(known_items) < _FOLDS:
        return None
    is_known = np.zeros(len(encoder.catalogue), bool)
    is_known[known_items] = True
    folds = _Folds(space, known_items)
    parts = [_empty_table()]
    hits_by_rank = np.zeros(CONTEXT_ITEMS)
    counts: Counter[str] = Counter()
    for queries, asked, targets, _ in requests_of(reader, world):
        lists = pipeline.top_k(queries, CONTEXT_ITEMS, pipeline.default_allowed(queries)).items
        asked = asked[queries.histories.lengths[asked] > 0]
        hits_by_rank += (targets.holds(asked[:, None], lists[asked]) / targets.lengths[asked, None]).sum(0)
        targets = targets.take(asked)
        in_catalogue = targets.items[targets.items != NO_ITEM]
        counts["requests"] += len(asked)
        counts["known_targets"] += int(is_known[in_catalogue].sum())
        counts["unknown_targets"] += int((~is_known[in_catalogue]).sum())
        counts["events"] += len(newest_events(queries.histories).items)
        targets = targets.filtered((targets.items != NO_ITEM) & is_known[targets.items])
        for simulated in folds.simulate(queries.histories.take(asked), lists[asked], targets):
            parts.append(_kept_rows(simulated, counts, world))
        totals = _summed(counts, world)
        if any(totals[name] >= limit for name, limit in _LIMITS.items()):
            break
    totals = _summed(counts, world)
    if not totals["hits"]:
        return None
    hits_by_rank = np.sum(world.all_gather(hits_by_rank.tolist()), 0)
    return NewItemRows(
        all_gather_table(pa.concat_tables(parts), world),
        requests=totals["simulated"],
        hits=totals["hits"],
        pool_share=min(1 / _FOLDS, _LARGEST_POOL / len(known_items)) * totals["simulated"] / totals["requests"],
        placement=_fitted_placement(hits_by_rank, totals, len(known_items), len(encoder.catalogue)),
    )


def _empty_table() -> pa.Table:
    no_features = as_column(np.zeros((0, 1), np.float32))
    return pa.table({"request": np.zeros(0, np.int64), "gain": np.zeros(0, np.float32), FEATURES: no_features})


def _kept_rows(simulated: _Simulated, counts: Counter[str], world: World) -> pa.Table:
    """Returns the rows of every request with a hit and of a sample of the others, and adds to `counts`."""
    is_hit = simulated.gains[:, 0] == 0
    request_ids = (counts["simulated"] + np.arange(len(is_hit))) * world.size + world.rank
    is_kept = simulated.is_real & (is_hit | (uniform(request_ids, _SALT) < _KEPT_MISSES))[:, None]
    counts["simulated"] += len(is_hit)
    counts["hits"] += int(is_hit.sum())
    counts["values"] += int(is_kept.sum()) * simulated.features.shape[2]
    return pa.table(
        {
            "request": request_ids[np.nonzero(is_kept)[0]],
            "gain": simulated.gains[is_kept],
            FEATURES: as_column(simulated.features[is_kept]),
        }
    )


def _fitted_placement(hits_by_rank: np.ndarray, totals: Counter[str], known_items: int, all_items: int) -> Placement:
    """Fits how the chance of a hit falls along a list, and how much rarer a target is among items with no event."""
    top_chance, steepness = _power_law((hits_by_rank + 1 / CONTEXT_ITEMS) / totals["requests"])
    targets_per_unknown_item = (totals["unknown_targets"] + 1) / max(all_items - known_items, 1)
    targets_per_known_item = totals["known_targets"] / known_items
    unsold_share = float(min(targets_per_unknown_item / targets_per_known_item, 1))
    return Placement(top_chance, steepness, unsold_share=unsold_share)


def _summed(counts: Counter[str], world: World) -> Counter[str]:
    return sum(map(Counter, world.all_gather(dict(counts))), Counter[str]())


class _Folds:
    """Treats each fold of the known items as new, with a content source of its own."""

    def __init__(self, space: ContentSpace, known_items: np.ndarray) -> None:
        self._space = space
        self._known_items = known_items
        self._sources: dict[int, ContentSource] = {}

    def simulate(self, histories: EventLists, lists: np.ndarray, targets: ItemLists) -> Iterator[_Simulated]:
        """Yields the requests that have a target, one fold at a time."""
        users = np.flatnonzero(targets.lengths)
        # One target of each request is picked by a hash, so that a large basket counts as one request.
        hashes = mix(np.add.reduceat(targets.items, targets.offsets[users]).astype(np.uint64)) >> np.uint64(8)
        picked = targets.items[targets.offsets[users] + hashes.astype(np.int64) % targets.lengths[users]]
        for fold in np.unique(_fold_of(picked)).tolist():
            in_fold = _fold_of(picked) == fold
            fold_targets = picked[in_fold]
            full_histories = histories.take(users[in_fold])
            without_fold = full_histories.filtered(_fold_of(full_histories.items) != fold)
            known_lists = lists[users[in_fold]]
            context = Context.of(without_fold, np.where(_fold_of(known_lists) == fold, NO_ITEM, known_lists))
            source = self._source(fold, fold_targets)
            # An item that the user has had cannot stand in for a new one, neither as a candidate nor as the target.
            candidates = source.best(context, CANDIDATES, Allowed(None, full_histories)).items
            is_usable = ~full_histories.holds(np.arange(len(full_histories)), fold_targets)
            is_target = candidates == fold_targets[:, None]
            yield _Simulated(
                ranker_features(source.likeness(context, candidates), without_fold)[is_usable],
                np.pad(candidates != NO_ITEM, ((0, 0), (1, 0)), constant_values=True)[is_usable],
                np.concatenate([~is_target.any(1, keepdims=True), is_target], 1).astype(np.float32)[is_usable],
            )

    def _source(self, fold: int, targets: np.ndarray) -> ContentSource:
        """Returns a source over the fold's items or, if they are many, over a sample of them and these `targets`."""
        if fold not in self._sources:
            pool = self._known_items[_fold_of(self._known_items) == fold]
            self._sources[fold] = ContentSource(self._space, pool[:: -(-len(pool) // _LARGEST_POOL)])
        source = self._sources[fold]
        pool = np.union1d(source.pool, targets)
        return source if len(pool) == len(source.pool) else source.grown(pool)


def _fold_of(items: np.ndarray) -> np.ndarray:
    return np.asarray(mix(items.astype(np.uint64) + np.uint64(_SALT)) % np.uint64(_FOLDS)).astype(np.int64)


def _power_law(chances: np.ndarray) -> tuple[float, float]:
    """Returns the most likely `a` and `b` for chances of `a * rank ** -b`, by a grid search over `b`."""
    steepnesses = np.linspace(0.3, 2, 35)
    shapes = np.arange(1, len(chances) + 1) ** -steepnesses[:, None]
    best = int((np.log(shapes / shapes.sum(1, keepdims=True)) @ chances).argmax())
    return float(chances.sum() / shapes[best].sum()), float(steepnesses[best])
