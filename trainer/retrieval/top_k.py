"""Each user's best items, exactly: by the products of vectors, or from a sparse matrix of scores.

Items are sorted by popularity, so ties go to the more popular.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from jagline.batches.encode.arrays import offsets_of
from jagline.trainer.retrieval.lists import NO_ITEM, Allowed, Candidates, ItemLists, among


class _BlockSize(NamedTuple):
    users: int
    scores: int


# A CPU's cache should serve the second pass over a block. A GPU needs few and large ones, here of 1 GiB.
_BLOCK_SIZES = {"cpu": _BlockSize(256, 1 << 22), "cuda": _BlockSize(4096, 1 << 28)}
_ITEMS_PER_SORTED_ENTRY = 16
_DENSE_OVER_STORED = 32  # up to this ratio of cells to entries, a dense copy is the fastest to look up in


@torch.no_grad()
def top_by_product(queries: Tensor, vectors: Tensor, k: int, allowed: Allowed) -> Candidates:
    """Computed on the vectors' device, in blocks of bounded size. The host waits for the device only at the end."""
    device = vectors.device
    if allowed.items is not None:
        vectors = vectors[_on_device(allowed.items, device)]
    found = Candidates.empty(len(queries), k)
    if not (len(queries) and len(vectors)):
        return found
    excluded = allowed.excluded_places()
    size = _BLOCK_SIZES[device.type]
    width = max(size.scores // min(len(queries), size.users), k)
    blocks = []
    for first in range(0, len(queries), size.users):
        users = np.arange(first, min(first + size.users, len(queries)))
        left_out = None if excluded is None else excluded.take(users)
        blocks.append(_best_of_block(queries[first : first + size.users], vectors, k, left_out, width))
    scores, places = (torch.cat(parts).cpu().numpy() for parts in zip(*blocks, strict=True))
    order = np.lexsort((places, -scores), axis=1)
    scores, places = (np.take_along_axis(part, order, 1) for part in (scores, places))
    items = places if allowed.items is None else allowed.items[places]
    found.items[:, : items.shape[1]] = np.where(scores == -np.inf, NO_ITEM, items)
    found.scores[:, : items.shape[1]] = scores
    return found


def _best_of_block(
    queries: Tensor, vectors: Tensor, k: int, excluded: ItemLists | None, width: int
) -> tuple[Tensor, Tensor]:
    """The scores and the rows of the best `k` vectors, which are scored `width` at a time."""
    starts = range(0, len(vectors), width)
    if excluded is not None:
        by_item = np.argsort(excluded.items, kind="stable")
        bounds = np.searchsorted(excluded.items[by_item], [*starts, len(vectors)]).tolist()
        pairs = _on_device(np.stack([excluded.owners[by_item], excluded.items[by_item] % width]), queries.device)
        never = queries.new_full((), -torch.inf)  # a Python number would be copied to the device for every block
    best_scores = queries.new_zeros(len(queries), 0)
    best_rows = best_scores.long()
    for number, start in enumerate(starts):
        scores = queries @ vectors[start : start + width].T
        if excluded is not None:
            users, columns = pairs[:, bounds[number] : bounds[number + 1]]
            scores.index_put_((users, columns), never)
        top = scores.topk(min(k, scores.shape[1]))
        merged = torch.cat([best_scores, top.values], 1).sort(dim=1, descending=True, stable=True)
        best_scores = merged.values[:, :k]
        best_rows = torch.cat([best_rows, top.indices + start], 1).gather(1, merged.indices[:, :k])
    return best_scores, best_rows


def _on_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def top_of_sparse(scores: scipy.sparse.csr_array, k: int, allowed: Allowed) -> Candidates:
    """Among the stored entries of `scores`, which is [users, items]. An item may be stored only once for a user."""
    excluded = allowed.excluded
    if excluded is not None and not is_wide(scores.shape[1], scores.nnz):
        scores = scores + excluded.weighted(np.full(len(excluded.items), -np.inf), scores.shape[1])
        excluded = None
    stored = ItemLists(scores.indptr.astype(np.int64), scores.indices)
    values = scores.data.astype(np.float32)
    if excluded is not None:
        values[excluded.holds(stored.owners, stored.items)] = -np.inf
    if allowed.items is not None and is_wide(scores.shape[1], scores.nnz):
        values[~among(stored.items, allowed.items)] = -np.inf
    elif allowed.items is not None:
        is_refused = np.ones(scores.shape[1], bool)
        is_refused[allowed.items] = False
        values[is_refused[stored.items]] = -np.inf
    chosen, lengths = largest_per_list(stored, values, k)
    found = Candidates.empty(len(stored), k)
    filled = np.arange(k) < lengths[:, None]
    found.items[filled] = stored.items[chosen]
    found.scores[filled] = values[chosen]
    return found


def largest_per_list(lists: ItemLists, values: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions of each list's `k` largest `values`, in falling order, and how many each has. -inf never counts."""
    # One integer orders the entries by falling value and then by item. Its low half is the item.
    bits = values.astype(np.float32, copy=False).view(np.int32)
    keys = ~(bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64) << 32 | lists.items
    parts = [np.zeros(0, np.int64)]
    for start, stop in pairwise(lists.offsets.tolist()):
        span = keys[start:stop]
        if stop - start > 2 * k:  # sorting is the costly part, so a long list is first cut down
            best = span.argpartition(k)[:k]
            parts.append(best[span[best].argsort()] + start)
        elif stop > start:
            parts.append(span.argsort()[:k] + start)
    positions = np.concatenate(parts)
    real = values[positions] != -np.inf
    return positions[real], np.diff(offsets_of(real)[offsets_of(np.minimum(lists.lengths, k))])


def values_at(scores: scipy.sparse.csr_array, candidates: np.ndarray) -> np.ndarray:
    """The entries of `scores` at each user's `candidates`, with 0 where none is stored."""
    users = np.arange(len(candidates))[:, None]
    items = np.maximum(candidates, 0)
    if scores.shape[1] * len(candidates) <= _DENSE_OVER_STORED * scores.nnz:
        return np.asarray(scores.toarray()[users, items])
    if is_wide(scores.shape[1], scores.nnz):
        scores.sum_duplicates()
    else:
        wanted = ItemLists(np.arange(len(candidates) + 1) * candidates.shape[1], items.ravel())
        scores = scores.multiply(wanted.matrix(scores.shape[1]))
        scores.sort_indices()
    if not scores.nnz:
        return np.zeros(candidates.shape, np.float32)
    keys = ItemLists(scores.indptr.astype(np.int64), scores.indices).owners << 32 | scores.indices
    wanted_keys = users << 32 | items
    places = np.minimum(np.searchsorted(keys, wanted_keys), len(keys) - 1)
    return np.where(keys[places] == wanted_keys, scores.data[places], 0)


def is_wide(items: int, entries: int) -> bool:
    """Whether sorting so few entries beats SciPy's sums and products, each of which clears a slot for every item."""
    return items > _ITEMS_PER_SORTED_ENTRY * entries
