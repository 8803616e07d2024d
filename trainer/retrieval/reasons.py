"""Why an item is in a list: the source that did most for it, and the user's item that did most in that source."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.encode.block import Ragged
from jagline.batches.events.fit import ALWAYS_FITTED
from jagline.trainer.retrieval.candidates.base import CandidateSource, SparseSource
from jagline.trainer.retrieval.candidates.popularity import Popularity
from jagline.trainer.retrieval.content import new_items
from jagline.trainer.retrieval.content.source import Context
from jagline.trainer.retrieval.lists import NO_ITEM, Queries
from jagline.trainer.retrieval.pipeline import RecommendationPipeline
from jagline.trainer.retrieval.ranked import RankedSources

_JUDGED_ITEMS = 50  # the newest distinct ones of a history, each of which costs a scoring
_USERS_AT_ONCE = 32


class Reasons(NamedTuple):
    """[users, k] each."""

    sources: np.ndarray  # names
    items: np.ndarray  # rows, or `NO_ITEM` where no past item helped


def reasons_for(pipeline: RecommendationPipeline, name: str, queries: Queries, lists: np.ndarray) -> Reasons:
    """For the `lists` that the pipeline gave. `name` is that of its source, if it has only one."""
    ranked = pipeline.source if isinstance(pipeline.source, RankedSources) else None
    found = Reasons(
        np.full(lists.shape, ALWAYS_FITTED if ranked else "popularity", object), np.full(lists.shape, NO_ITEM)
    )
    for start in range(0, len(lists), _USERS_AT_ONCE):
        users = np.arange(start, min(start + _USERS_AT_ONCE, len(lists)))
        part = Reasons(found.sources[start : users[-1] + 1], found.items[start : users[-1] + 1])
        asked = queries if len(users) == len(queries) else queries.take(users)
        by_content = (lists[users] >= pipeline.first_new) | pipeline.have_only_new_items(asked)[:, None]
        by_events = (lists[users] != NO_ITEM) & ~by_content & (asked.histories.lengths > 0)[:, None]
        if by_events.any():
            known = np.where(by_events, lists[users], 0)
            sources = (
                {source: ranked.sources[source] for source in ranked.blend.served}
                if ranked
                else {name: pipeline.source}
            )
            _explain_known(sources, ranked, asked, known, by_events, part)
        if (by_content := by_content & (lists[users] != NO_ITEM)).any():
            part.sources[by_content] = new_items.NAME
            part.items[by_content] = _most_alike(pipeline, asked, np.maximum(lists[users], 0))[by_content]
    return found


def _explain_known(
    sources: dict[str, CandidateSource],
    ranked: RankedSources | None,
    queries: Queries,
    items: np.ndarray,
    wanted: np.ndarray,
    found: Reasons,
) -> None:
    """A source's part is what the ranker's score loses without it. One that has nothing on an item has no part."""
    scores = {name: source.score(queries, items) for name, source in sources.items()}
    parts = np.zeros((len(sources), *items.shape), np.float32)
    if ranked and ranked.ranker:
        features = ranked.feature_matrix(queries, items)
        whole = ranked.ranker(features)
        for part, name in zip(parts, sources, strict=True):
            without = features.copy()
            without[:, :, ranked.blend.columns(name)] = ranked.blend.means[ranked.blend.columns(name)]
            part[:] = whole - ranked.ranker(without)
    for part, (name, source) in zip(parts, sources.items(), strict=True):
        if isinstance(source, SparseSource):
            part[scores[name] <= 0] = -np.inf
    best = np.where(wanted & np.isfinite(parts).any(0), parts.argmax(0), -1)
    variants, owners, left_out = _each_left_out(queries)
    for number, (name, source) in enumerate(sources.items()):
        found.sources[is_best := best == number] = name
        if isinstance(source, Popularity) or not is_best.any():
            continue
        losses = scores[name][owners] - source.score(variants, items[owners])
        for user in np.flatnonzero(is_best.any(1)).tolist():
            span = slice(*np.searchsorted(owners, [user, user + 1]))
            helped = is_best[user] & (losses[span].max(0) > 0)
            found.items[user, helped] = left_out[span][losses[span].argmax(0)][helped]


def _each_left_out(queries: Queries) -> tuple[Queries, np.ndarray, np.ndarray]:
    """A query for each of a user's newest items, without its events. Also each one's user, and that item."""
    histories = queries.histories
    newest_first = (part[::-1].tolist() for part in np.split(histories.items, histories.offsets[1:-1]))
    judged = [list(dict.fromkeys(items))[:_JUDGED_ITEMS] for items in newest_first]
    owners = np.repeat(np.arange(len(judged)), list(map(len, judged)))
    left_out = np.array([item for items in judged for item in items], np.int64)
    block = queries.encoded.take(owners)
    events = block.sequences[0]
    kept = events.arrays["ids"] != np.repeat(left_out, events.lengths)
    shorter = Ragged(offsets_of(kept)[events.offsets], {name: array[kept] for name, array in events.arrays.items()})
    return Queries(replace(block, sequences=[shorter])), owners, left_out


def _most_alike(pipeline: RecommendationPipeline, queries: Queries, items: np.ndarray) -> np.ndarray:
    """For each of `items`, the one of its user's history that adds most to its likeness."""
    assert pipeline.new_items is not None
    context = Context.of(queries.events)
    shares = np.zeros((*context.items.shape, items.shape[1]), np.float32)
    for similarities in pipeline.new_items.source.similarities(context.items, items):
        shares += context.weights[:, 0, :, None] * np.square(similarities)
    return np.where(shares.any(1), np.take_along_axis(context.items, shares.argmax(1), 1), NO_ITEM)
