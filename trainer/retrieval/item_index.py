"""Searches a bundle's item vectors: exactly, or for a large catalogue approximately, through Faiss."""

import logging
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagline.trainer.retrieval.lists import NO_ITEM, Allowed, Candidates
from jagline.trainer.retrieval.top_k import top_by_product

log = logging.getLogger("jagline")

EXACT_ITEMS = 100_000  # a catalogue of up to this many items is searched exactly
# Up to this many allowed items are searched exactly. Gathering the vectors of more is slower than scanning all codes.
_EXACT_ALLOWED = 30_000
_TRAINING_ITEMS = 20_000  # about how many vectors the quantizer is trained on
_BITS = 4  # per code; Faiss's fast scan needs 4, so that its look-up tables fit in registers
_SHORTLIST = 40  # the default number of shortlisted items for each item that is asked for
_RESCORED_VALUES = 1 << 24  # the most vector entries that are gathered at once to score shortlists


class ItemIndex:
    """Finds the items whose vectors have the largest dot products with a query.

    For a large catalogue, Faiss scans product-quantized codes for a shortlist, which is then scored with the full
    vectors. The index is stored as plain arrays, since Faiss's own reader is not meant for untrusted files.
    """

    def __init__(self, vectors: Tensor, stored: Mapping[str, np.ndarray] | None = None, exact: bool = False) -> None:
        self.vectors = vectors
        self.shortlist = int(stored["shortlist"][0]) if stored else _SHORTLIST
        self.searched = len(vectors)  # an unrestricted search finds only the rows before this
        # In a pipeline, other sources propose items too, so a longer shortlist is used only for the top ten.
        self.feeds_ranker = False
        self._quantized: Any = None
        # Faiss's codes are scanned on the host, so a GPU searches its own copy of the vectors instead.
        if exact or vectors.is_cuda or len(vectors) <= EXACT_ITEMS:
            return
        if find_spec("faiss") is None:
            log.warning("Searching all %s items exactly. The `faiss` extra makes that faster.", f"{len(vectors):,}")
            return
        import faiss

        dim = vectors.shape[1] + vectors.shape[1] % 2
        self._quantized = faiss.IndexPQ(dim, dim // 2, _BITS, faiss.METRIC_INNER_PRODUCT)
        if stored:
            faiss.copy_array_to_vector(stored["centroids"], self._quantized.pq.centroids)
            self._quantized.is_trained = True
            self._codes = stored["codes"].copy()
            if (
                self._codes.shape != (len(vectors), self._quantized.code_size)
                or len(stored["centroids"]) != dim << _BITS
            ):
                raise ValueError("the item index does not fit the catalogue")
        else:
            self._quantized.train(_padded_to_even(vectors[:: max(len(vectors) // _TRAINING_ITEMS, 1)]))
            self._codes = self._quantized.sa_encode(_padded_to_even(vectors))
        self._rebuild_scanner()

    @property
    def is_exact(self) -> bool:
        return self._quantized is None

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the Faiss index in the form that the constructor takes as `stored`."""
        import faiss

        centroids = faiss.vector_to_array(self._quantized.pq.centroids)
        return {"centroids": centroids, "codes": self._codes, "shortlist": np.array([self.shortlist])}

    def update(self, vectors: Tensor) -> None:
        """Takes new vectors, and encodes those that have changed. The quantizer's centroids stay as they are."""
        earlier = self.vectors
        self.vectors = vectors
        if self._quantized is not None and len(changed := (vectors != earlier).any(1).nonzero()[:, 0]):
            self._codes[changed.numpy()] = self._quantized.sa_encode(_padded_to_even(vectors[changed]))
            self._rebuild_scanner()

    def top(self, queries: Tensor, k: int, allowed: Allowed) -> Candidates:
        """Returns the `k` allowed items with the largest dot products for each query."""
        per_item = min(self.shortlist, _SHORTLIST) if self.feeds_ranker else self.shortlist
        most_excluded = 0 if allowed.excluded is None else int(allowed.excluded.lengths.max(initial=0))
        shortlist_length = max(self.shortlist * 10, per_item * k) + most_excluded
        choices = self.searched if allowed.items is None else len(allowed.items)
        must_be_exact = allowed.items is not None and (allowed.exact or choices <= _EXACT_ALLOWED)
        shortlist_saves_little = 4 * shortlist_length > choices
        if self._quantized is None or must_be_exact or shortlist_saves_little or not len(queries):
            vectors = self.vectors[: self.searched] if allowed.items is None else self.vectors
            return top_by_product(queries, vectors, k, allowed)
        return self._approximate_top(queries, k, allowed, shortlist_length)

    def _approximate_top(self, queries: Tensor, k: int, allowed: Allowed, shortlist_length: int) -> Candidates:
        candidates = Candidates.empty(len(queries), k)
        users_at_once = max(_RESCORED_VALUES // (shortlist_length * self.vectors.shape[1]), 1)
        for first in range(0, len(queries), users_at_once):
            users = np.arange(first, min(first + users_at_once, len(queries)))
            # Sorted by row, so that ties go to the more popular item, as in an exact search.
            shortlist = np.sort(self._shortlist(queries[users], shortlist_length, allowed.items), 1)
            scores = torch.bmm(self.vectors[shortlist], queries[users, :, None])[:, :, 0].numpy()
            if allowed.excluded is not None:
                scores[allowed.excluded.take(users).holds(users[:, None] - first, shortlist)] = -np.inf
            order = np.argsort(-scores, 1, kind="stable")[:, :k]
            candidates.items[users] = np.take_along_axis(shortlist, order, 1)
            candidates.scores[users] = np.take_along_axis(scores, order, 1)
        candidates.items[candidates.scores == -np.inf] = NO_ITEM
        return candidates

    def recall(self, queries: Tensor, k: int = 10) -> float:
        """Returns the share of the exact top `k` that `top` finds."""
        approximate = self.top(queries, k, Allowed()).items
        exact = top_by_product(queries, self.vectors, k, Allowed()).items
        return float((approximate[:, :, None] == exact[:, None, :]).any(1).mean())

    def _shortlist(self, queries: Tensor, length: int, allowed: np.ndarray | None) -> np.ndarray:
        import faiss

        if allowed is None and self.searched == len(self.vectors):
            return np.asarray(self._scanner.search(_padded_to_even(queries), length)[1])
        is_allowed = np.zeros(len(self.vectors), bool)
        is_allowed[slice(self.searched) if allowed is None else allowed] = True
        bits = np.packbits(is_allowed, bitorder="little")
        selector = faiss.IDSelectorBitmap(len(bits), faiss.swig_ptr(bits))
        parameters = faiss.SearchParameters()
        parameters.sel = selector
        return np.asarray(self._scanner.search(_padded_to_even(queries), length, params=parameters)[1])

    def _rebuild_scanner(self) -> None:
        import faiss

        self._quantized.reset()
        self._quantized.add_sa_codes(self._codes)
        self._scanner = faiss.IndexPQFastScan(self._quantized)


def _padded_to_even(vectors: Tensor) -> np.ndarray:
    """Returns the vectors with an even width, since each code stands for two dimensions."""
    return np.ascontiguousarray(torch.nn.functional.pad(vectors, (0, vectors.shape[1] % 2)).numpy())
