"""Each user's best items, exactly: by the products of vectors, or from a sparse matrix of scores.

Items are sorted by popularity, so ties go to the more popular.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from jagline.batches.encode.arrays import offsets_of, ranges
from jagline.trainer.retrieval.lists import NO_ITEM, Allowed, Candidates, ItemLists


class _BlockSize(NamedTuple):
    users: int
    scores: int


# A CPU's cache should serve the second pass over a block. A GPU needs few and large ones, here of 1 GiB.
_BLOCK_SIZES = {"cpu": _BlockSize(256, 1 << 22), "cuda": _BlockSize(4096, 1 << 28)}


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
    """Among the stored entries of `scores`, which is [users, items]."""
    stored = ItemLists(scores.indptr.astype(np.int64), scores.indices)
    values = np.where(allowed.permits(stored.owners, stored.items), scores.data, -np.inf).astype(np.float32)
    chosen, lengths = largest_per_list(stored, values, k)
    found = Candidates.empty(len(stored), k)
    filled = np.arange(k) < lengths[:, None]
    found.items[filled] = stored.items[chosen]
    found.scores[filled] = values[chosen]
    return found


def largest_per_list(lists: ItemLists, values: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions of each list's `k` largest `values`, in falling order, and how many each has. -inf never counts."""
    kept = values != -np.inf
    # Sorting is the costly part, so a long list is first cut down by a partition.
    for number in np.flatnonzero(lists.lengths > 2 * k).tolist():
        span = slice(lists.offsets[number], lists.offsets[number + 1])
        kept[span] &= ~(values[span] < np.partition(values[span], -k)[-k])
    positions = np.flatnonzero(kept)
    owners = np.searchsorted(lists.offsets, positions, "right") - 1
    positions = positions[np.lexsort((lists.items[positions], -values[positions], owners))]
    counts = np.bincount(owners, minlength=len(lists))
    lengths = np.minimum(counts, k)
    return positions[ranges(offsets_of(counts)[:-1], lengths)], lengths
