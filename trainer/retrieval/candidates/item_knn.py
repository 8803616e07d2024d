"""What a retrieval model has to beat: popularity, and item-kNN."""

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from jagline.batches.encode.arrays import ListCutter, offsets_of, ranges
from jagline.batches.encode.block import Ragged
from jagline.batches.events.catalogue import Catalogue
from jagline.batches.events.examples import HISTORY
from jagline.batches.sources.base import Source
from jagline.trainer.retrieval.top_k import Top, top_items

_NEIGHBOURS = 100
_MOST_EVENTS = 5_000_000
_BLOCK_ITEMS = 2048


class ItemKnn:
    """Cosine similarity over the training windows. An item's score is the sum of its similarities to the history."""

    def __init__(self, windows: Source, catalogue: Catalogue) -> None:
        baskets = _matrix(_windows(windows, catalogue), len(catalogue))
        by_item = (baskets @ scipy.sparse.diags_array(np.maximum(baskets.sum(0), 1) ** -0.5)).T.tocsr()
        by_window = by_item.T.tocsr()
        blocks = range(0, len(catalogue), _BLOCK_ITEMS)
        self._similar = scipy.sparse.vstack(
            [_nearest(by_item[start : start + _BLOCK_ITEMS] @ by_window, start) for start in blocks], "csr"
        )
        # Far below any similarity, so that popularity only settles ties and fills a short list.
        self._popularity = torch.from_numpy(-np.arange(len(catalogue)) / len(catalogue) * 1e-9)

    def top(self, history: Ragged, k: int, seen: Ragged | None) -> Top:
        sums = _matrix(history, len(self._popularity)) @ self._similar

        def scores(users: slice, items: slice) -> Tensor:
            return torch.from_numpy(sums[users][:, items].toarray()).add_(self._popularity[items])

        return top_items(scores, sums.shape[0], sums.shape[1], k, seen)


def _windows(source: Source, catalogue: Catalogue) -> Ragged:
    """Up to about `_MOST_EVENTS`. Users lie in the order of their keys' buckets, so the first are a fair sample."""
    items, lengths, total = [], [], 0
    for chunk in (chunk for group in source.row_groups for chunk in source.read(group, [HISTORY], 1 << 15)):
        entries, own, _ = ListCutter(None).cut(chunk.column(0))
        items.append(catalogue.rows_of(entries.to_numpy()))
        lengths.append(own)
        if (total := total + len(entries)) >= _MOST_EVENTS:
            break
    return Ragged(offsets_of(np.concatenate(lengths)), {"ids": np.concatenate(items)})


def _matrix(lists: Ragged, items: int) -> scipy.sparse.csr_array:
    """1 where a list holds an item."""
    ids = lists.arrays["ids"]
    shape = len(lists.lengths), items
    matrix = scipy.sparse.csr_array((np.ones(len(ids)), ids.copy(), lists.offsets.copy()), shape)
    matrix.sum_duplicates()
    matrix.data[:] = 1
    return matrix


def _nearest(similar: scipy.sparse.csr_array, first_item: int) -> scipy.sparse.csr_array:
    """Each row's largest entries, without the item itself."""
    lengths = np.diff(similar.indptr)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    values = np.where(similar.indices == rows + first_item, 0, similar.data)
    kept = np.minimum(lengths, _NEIGHBOURS)
    chosen = np.lexsort((similar.indices, -values, rows))[ranges(similar.indptr[:-1].astype(np.int64), kept)]
    return scipy.sparse.csr_array((values[chosen], similar.indices[chosen], offsets_of(kept)), similar.shape)
