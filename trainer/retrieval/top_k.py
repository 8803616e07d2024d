"""Each user's best items, exactly, in blocks of bounded size. No torchrec here."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from jagline.batches.encode.block import Ragged

_BLOCK_SCORES = 1 << 22  # small enough for a CPU's cache to serve the second pass over them
_BLOCK_USERS = 256

Top = tuple[np.ndarray, np.ndarray]  # [users, k]: items, with -1 past a list's end, and their scores


def top_items(
    scores_of: Callable[[slice, slice], Tensor], users: int, items: int, k: int, seen: Ragged | None = None
) -> Top:
    """`scores_of` gives fresh scores for a run of users and a run of items. `seen` items are left out."""
    k, width = min(k, items), max(_BLOCK_SCORES // min(max(users, 1), _BLOCK_USERS), k)
    found: list[Top] = [(np.zeros((0, k), np.int64), np.zeros((0, k), np.float32))]
    for first in range(0, users, _BLOCK_USERS):
        some = slice(first, min(first + _BLOCK_USERS, users))
        own = None if seen is None else seen.take(np.arange(some.start, some.stop))
        best: list[tuple[Tensor, Tensor]] = []
        for start in range(0, items, width):
            scores = scores_of(some, slice(start, min(start + width, items)))
            if own is not None:
                rows, columns = np.repeat(np.arange(len(scores)), own.lengths), own.arrays["ids"] - np.int64(start)
                inside = (columns >= 0) & (columns < scores.shape[1])
                scores[torch.from_numpy(rows[inside]), torch.from_numpy(columns[inside])] = -torch.inf
            top = scores.topk(min(k, scores.shape[1]))
            best.append((top.values, top.indices + start))
        values, indices = (torch.cat(parts, 1).cpu().numpy() for parts in zip(*best, strict=True))
        order = np.lexsort((indices, -values), axis=1)[:, :k]  # among equals, the more popular item first
        values, indices = (np.take_along_axis(part, order, 1) for part in (values, indices))
        found.append((np.where(values == -np.inf, -1, indices), values))
    indices, values = map(np.concatenate, zip(*found, strict=True))
    return indices, values


def top_by_product(queries: Tensor, candidates: Tensor, k: int, seen: Ragged | None = None) -> Top:
    return top_items(lambda users, items: queries[users] @ candidates[items].T, len(queries), len(candidates), k, seen)


def top_by_popularity(events: np.ndarray, users: int, k: int, seen: Ragged | None = None) -> Top:
    """`events` falls, so an item's place decides. Its score is its share of the events."""
    enough = min(k + (0 if seen is None else int(seen.lengths.max(initial=0))), len(events))
    places = -torch.arange(enough, dtype=torch.float64)
    items, _ = top_items(lambda some, run: places[run].repeat(some.stop - some.start, 1), users, enough, k, seen)
    return items, np.where(items < 0, -np.inf, events[items] / max(events.sum(), 1)).astype(np.float32)


def or_popular(top: Top, known: np.ndarray, events: np.ndarray) -> Top:
    """Users who are not `known`, as none of their items is, get the popular ones."""
    if not known.all():
        for ours, popular in zip(top, top_by_popularity(events, 1, top[0].shape[1]), strict=True):
            ours[~known] = popular
    return top
