"""Finds each user's best items exactly, from dot products of vectors or from a sparse matrix of scores.

Items are sorted by popularity, so ties go to the more popular.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from jagline.batches.encode.arrays import offsets_of
from jagline.trainer.retrieval.lists import NO_ITEM, Allowed, Candidates, ItemLists, find_sorted, isin_sorted, pair_keys


class _BlockSize(NamedTuple):
    users: int
    scores: int


# On a CPU, a block's scores should still be in the cache when `topk` reads them. A GPU needs few, large blocks, here of
# 1 GiB.
_BLOCK_SIZES = {"cpu": _BlockSize(256, 1 << 22), "cuda": _BlockSize(4096, 1 << 28)}
_ITEMS_PER_SORTED_ENTRY = 16  # see `is_very_sparse`
_DENSE_OVER_STORED = 32  # with up to this many cells per stored entry, look-ups are fastest in a dense copy


@torch.no_grad()
def top_by_product(queries: Tensor, vectors: Tensor, k: int, allowed: Allowed) -> Candidates:
    """Returns the `k` allowed items whose `vectors` have the largest dot products with each query.

    It computes on the vectors' device, in blocks of bounded size, and the host waits for the device only at the end.
    """
    device = vectors.device
    if allowed.items is not None:
        vectors = vectors[_on_device(allowed.items, device)]
    candidates = Candidates.empty(len(queries), k)
    if not (len(queries) and len(vectors)):
        return candidates
    excluded = allowed.excluded_indices()
    block_size = _BLOCK_SIZES[device.type]
    items_per_block = max(block_size.scores // min(len(queries), block_size.users), k)
    blocks = []
    for first in range(0, len(queries), block_size.users):
        users = np.arange(first, min(first + block_size.users, len(queries)))
        block_excluded = None if excluded is None else excluded.take(users)
        blocks.append(
            _best_of_block(queries[first : first + block_size.users], vectors, k, block_excluded, items_per_block)
        )
    scores = torch.cat([block_scores for block_scores, _ in blocks]).cpu().numpy()
    indices = torch.cat([block_indices for _, block_indices in blocks]).cpu().numpy()
    order = np.lexsort((indices, -scores), axis=1)  # `topk` leaves the order of ties open
    scores = np.take_along_axis(scores, order, 1)
    indices = np.take_along_axis(indices, order, 1)
    items = indices if allowed.items is None else allowed.items[indices]
    candidates.items[:, : items.shape[1]] = np.where(scores == -np.inf, NO_ITEM, items)
    candidates.scores[:, : items.shape[1]] = scores
    return candidates


def _best_of_block(
    queries: Tensor, vectors: Tensor, k: int, excluded: ItemLists | None, width: int
) -> tuple[Tensor, Tensor]:
    """Returns the scores and the rows of each query's best `k` vectors, which are scored `width` at a time."""
    starts = range(0, len(vectors), width)
    if excluded is not None:
        # The excluded (user, column) cells go to the device in one copy, sorted so that each block's are one slice.
        by_item = np.argsort(excluded.items, kind="stable")
        bounds = np.searchsorted(excluded.items[by_item], [*starts, len(vectors)]).tolist()
        excluded_cells = _on_device(
            np.stack([excluded.owners[by_item], excluded.items[by_item] % width]), queries.device
        )
        # A Python number would be copied to the device for every block.
        minus_infinity = queries.new_full((), -torch.inf)
    best_scores = queries.new_zeros(len(queries), 0)
    best_rows = best_scores.long()
    for number, start in enumerate(starts):
        scores = queries @ vectors[start : start + width].T
        if excluded is not None:
            users, columns = excluded_cells[:, bounds[number] : bounds[number + 1]]
            scores.index_put_((users, columns), minus_infinity)
        top = scores.topk(min(k, scores.shape[1]))
        merged = torch.cat([best_scores, top.values], 1).sort(dim=1, descending=True, stable=True)
        best_scores = merged.values[:, :k]
        best_rows = torch.cat([best_rows, top.indices + start], 1).gather(1, merged.indices[:, :k])
    return best_scores, best_rows


def _on_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def top_of_sparse(scores: scipy.sparse.csr_array, k: int, allowed: Allowed) -> Candidates:
    """Returns each user's best `k` allowed items among the stored entries of `scores`, which is [users, items].

    No user may have two entries for one item.
    """
    excluded = allowed.excluded
    if excluded is not None and not is_very_sparse(scores.shape[1], scores.nnz):
        scores = scores + excluded.weighted(np.full(len(excluded.items), -np.inf), scores.shape[1])
        excluded = None
    stored = ItemLists(scores.indptr.astype(np.int64), scores.indices)
    values = scores.data.astype(np.float32)
    if excluded is not None:
        values[excluded.holds(stored.owners, stored.items)] = -np.inf
    if allowed.items is not None and is_very_sparse(scores.shape[1], scores.nnz):
        values[~isin_sorted(stored.items, allowed.items)] = -np.inf
    elif allowed.items is not None:
        is_refused = np.ones(scores.shape[1], bool)
        is_refused[allowed.items] = False
        values[is_refused[stored.items]] = -np.inf
    chosen, lengths = largest_per_list(stored, values, k)
    candidates = Candidates.empty(len(stored), k)
    filled = np.arange(k) < lengths[:, None]
    candidates.items[filled] = stored.items[chosen]
    candidates.scores[filled] = values[chosen]
    return candidates


def largest_per_list(lists: ItemLists, values: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the positions of each list's `k` largest `values`, largest first, and how many each list has.

    Entries of -inf are left out.
    """
    # Each entry becomes one int64 that sorts by descending value, and then by the item in its low half. A float's bits
    # sort as the float does once the magnitude bits of negative numbers are flipped, and `~` reverses that order.
    bits = values.astype(np.float32, copy=False).view(np.int32)
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64)
    keys = ~keys << 32 | lists.items
    parts = [np.zeros(0, np.int64)]
    for start, stop in pairwise(lists.offsets.tolist()):
        list_keys = keys[start:stop]
        if stop - start > 2 * k:  # sorting is the costly part, so a long list is first cut down
            best = list_keys.argpartition(k)[:k]
            parts.append(best[list_keys[best].argsort()] + start)
        elif stop > start:
            parts.append(list_keys.argsort()[:k] + start)
    positions = np.concatenate(parts)
    is_allowed = values[positions] != -np.inf
    return positions[is_allowed], np.diff(offsets_of(is_allowed)[offsets_of(np.minimum(lists.lengths, k))])


def values_at(scores: scipy.sparse.csr_array, candidates: np.ndarray) -> np.ndarray:
    """Returns the entries of `scores` at each user's `candidates`, with 0 where none is stored."""
    users = np.arange(len(candidates))[:, None]
    items = np.maximum(candidates, 0)
    if scores.shape[1] * len(candidates) <= _DENSE_OVER_STORED * scores.nnz:
        return np.asarray(scores.toarray()[users, items])
    if is_very_sparse(scores.shape[1], scores.nnz):
        scores.sum_duplicates()  # this sorts the entries too
    else:
        # Dropping all but the candidates' entries first leaves far less to sort.
        wanted = ItemLists(np.arange(len(candidates) + 1) * candidates.shape[1], items.ravel())
        scores = scores.multiply(wanted.matrix(scores.shape[1]))
        scores.sort_indices()
    if not scores.nnz:
        return np.zeros(candidates.shape, np.float32)
    stored = ItemLists(scores.indptr.astype(np.int64), scores.indices)
    indices, is_stored = find_sorted(pair_keys(users, items), pair_keys(stored.owners, stored.items))
    return np.where(is_stored, scores.data[indices], 0)


def is_very_sparse(items: int, entries: int) -> bool:
    """Returns whether there are so few entries that sorting them is faster than a SciPy sum or product.

    Each of those clears a work array with a slot for every item.
    """
    return items > _ITEMS_PER_SORTED_ENTRY * entries
