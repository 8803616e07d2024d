"""Says why an item is in a list: the source that did most for it, and the user's item that did most there."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.encode.block import Ragged
from jagline.batches.events.fit import ALWAYS_FITTED
from jagline.trainer.retrieval.candidates.base import CandidateSource, SparseSource
from jagline.trainer.retrieval.candidates.popularity import Popularity
from jagline.trainer.retrieval.content import new_items
from jagline.trainer.retrieval.content.source import WHOLE_HISTORY, Context
from jagline.trainer.retrieval.lists import NO_ITEM, Queries
from jagline.trainer.retrieval.pipeline import RecommendationPipeline
from jagline.trainer.retrieval.ranked import RankedSources

_TRIED_ITEMS = 50  # how many of a user's newest distinct items are tried, at one scoring each
_USERS_AT_ONCE = 32


class Reasons(NamedTuple):
    """The reason for each entry of each list, as two arrays of [users, k]."""

    sources: np.ndarray  # the source's name
    items: np.ndarray  # the row of the user's past item, or `NO_ITEM` if none helped


def reasons_for(pipeline: RecommendationPipeline, name: str, queries: Queries, lists: np.ndarray) -> Reasons:
    """Returns the reasons for `lists`, which the pipeline gave. `name` names its source, if it has only one."""
    ranked = pipeline.source if isinstance(pipeline.source, RankedSources) else None
    sources = {served: ranked.sources[served] for served in ranked.blend.served} if ranked else {name: pipeline.source}
    # An entry that nothing else explains was filled in for its popularity.
    popularity_name = ALWAYS_FITTED if ranked else "popularity"
    reasons = Reasons(np.full(lists.shape, popularity_name, object), np.full(lists.shape, NO_ITEM))
    for start in range(0, len(lists), _USERS_AT_ONCE):
        stop = min(start + _USERS_AT_ONCE, len(lists))
        batch = queries if stop - start == len(queries) else queries.take(np.arange(start, stop))
        items = lists[start:stop]
        batch_reasons = Reasons(reasons.sources[start:stop], reasons.items[start:stop])  # views, filled in place
        is_item = items != NO_ITEM
        by_content = is_item & ((items >= pipeline.first_new) | pipeline.have_only_new_items(batch)[:, None])
        by_events = is_item & ~by_content & (batch.histories.lengths > 0)[:, None]
        if by_events.any():
            _explain_known(sources, ranked, batch, np.where(by_events, items, 0), by_events, batch_reasons)
        if by_content.any():
            batch_reasons.sources[by_content] = new_items.NAME
            batch_reasons.items[by_content] = _most_similar_past_item(pipeline, batch, np.maximum(items, 0))[by_content]
    return reasons


def _explain_known(
    sources: dict[str, CandidateSource],
    ranked: RankedSources | None,
    queries: Queries,
    items: np.ndarray,
    wanted: np.ndarray,
    reasons: Reasons,
) -> None:
    """Fills in `reasons` for those of the known `items` that are marked in `wanted`.

    The past item that did most is the one without which the source's score falls furthest.
    """
    scores = {name: source.score(queries, items) for name, source in sources.items()}
    contributions = _contributions(sources, ranked, queries, items, scores)
    best_source = np.where(wanted & np.isfinite(contributions).any(0), contributions.argmax(0), -1)
    variants = _leave_one_out(queries)
    for number, (name, source) in enumerate(sources.items()):
        is_best = best_source == number
        reasons.sources[is_best] = name
        if isinstance(source, Popularity) or not is_best.any():
            continue
        losses = scores[name][variants.users] - source.score(variants.queries, items[variants.users])
        for user in np.flatnonzero(is_best.any(1)).tolist():
            of_user = slice(*np.searchsorted(variants.users, [user, user + 1]))
            helped = is_best[user] & (losses[of_user].max(0) > 0)
            reasons.items[user, helped] = variants.left_out[of_user][losses[of_user].argmax(0)][helped]


def _contributions(
    sources: dict[str, CandidateSource],
    ranked: RankedSources | None,
    queries: Queries,
    items: np.ndarray,
    scores: dict[str, np.ndarray],
) -> np.ndarray:
    """Returns [sources, users, items]: how far the ranker's score falls if a source's features become their means.

    It is 0 without a ranker, and -inf where a sparse source has no score for the item.
    """
    contributions = np.zeros((len(sources), *items.shape), np.float32)
    if ranked and ranked.ranker:
        features = ranked.feature_matrix(queries, items)
        with_all = ranked.ranker(features)
        for contribution, name in zip(contributions, sources, strict=True):
            without_source = features.copy()
            without_source[:, :, ranked.blend.columns(name)] = ranked.blend.means[ranked.blend.columns(name)]
            contribution[:] = with_all - ranked.ranker(without_source)
    for contribution, (name, source) in zip(contributions, sources.items(), strict=True):
        if isinstance(source, SparseSource):
            contribution[scores[name] <= 0] = -np.inf
    return contributions


class _Variants(NamedTuple):
    """Copies of users' queries, each of which lacks the events of one item."""

    queries: Queries
    users: np.ndarray  # for each copy, the index of its user, in ascending order
    left_out: np.ndarray  # for each copy, the item that it lacks


def _leave_one_out(queries: Queries) -> _Variants:
    """Returns a variant of each user's query for each of their newest distinct items."""
    histories = queries.histories
    newest_first = (part[::-1].tolist() for part in np.split(histories.items, histories.offsets[1:-1]))
    tried = [list(dict.fromkeys(items))[:_TRIED_ITEMS] for items in newest_first]
    users = np.repeat(np.arange(len(tried)), list(map(len, tried)))
    left_out = np.array([item for items in tried for item in items], np.int64)
    block = queries.encoded.take(users)
    events = block.sequences[0]
    kept = events.arrays["ids"] != np.repeat(left_out, events.lengths)
    shorter = Ragged(offsets_of(kept)[events.offsets], {name: array[kept] for name, array in events.arrays.items()})
    return _Variants(Queries(replace(block, sequences=[shorter])), users, left_out)


def _most_similar_past_item(pipeline: RecommendationPipeline, queries: Queries, items: np.ndarray) -> np.ndarray:
    """Returns, for each of `items`, the item of its user's history that adds most to its content score."""
    assert pipeline.new_items is not None
    context = Context.of(queries.events)
    shares = np.zeros((*context.items.shape, items.shape[1]), np.float32)
    for similarities in pipeline.new_items.source.similarities(context.items, items):
        shares += context.weights[:, WHOLE_HISTORY, :, None] * np.square(similarities)
    return np.where(shares.any(1), np.take_along_axis(context.items, shares.argmax(1), 1), NO_ITEM)
