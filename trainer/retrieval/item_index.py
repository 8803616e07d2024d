"""The item vectors of a bundle, searched exactly or, for a large catalogue, through Faiss."""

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

EXACT_ITEMS = 100_000
_EXACT_ALLOWED = 30_000  # gathering the vectors of more would take longer than a scan of all codes
_TRAINING_ITEMS = 20_000
_BITS = 4  # what Faiss scans in registers
_SHORTLIST = 40  # candidates per item asked for
_RESCORED_VALUES = 1 << 24


class ItemIndex:
    """Faiss scans 4-bit product codes for a shortlist, which the whole vectors then put in order.

    The stored form is plain arrays, since Faiss's own reader is not meant for files from elsewhere.
    """

    def __init__(self, vectors: Tensor, stored: Mapping[str, np.ndarray] | None = None, exact: bool = False) -> None:
        self.vectors = vectors
        self.shortlist = int(stored["shortlist"][0]) if stored else _SHORTLIST
        self.searched = len(vectors)  # the leading rows that a search may find
        self.feeds_ranker = False  # if so, only the top ten get a longer shortlist, as other sources propose items too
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
            self._quantized.train(_even(vectors[:: max(len(vectors) // _TRAINING_ITEMS, 1)]))
            self._codes = self._quantized.sa_encode(_even(vectors))
        self._pack()

    @property
    def is_exact(self) -> bool:
        return self._quantized is None

    def to_arrays(self) -> dict[str, np.ndarray]:
        import faiss

        centroids = faiss.vector_to_array(self._quantized.pq.centroids)
        return {"centroids": centroids, "codes": self._codes, "shortlist": np.array([self.shortlist])}

    def update(self, vectors: Tensor) -> None:
        """Codes the vectors that have changed anew. The centroids stay until the next base."""
        earlier = self.vectors
        self.vectors = vectors
        if self._quantized is not None and len(changed := (vectors != earlier).any(1).nonzero()[:, 0]):
            self._codes[changed.numpy()] = self._quantized.sa_encode(_even(vectors[changed]))
            self._pack()

    def top(self, queries: Tensor, k: int, allowed: Allowed) -> Candidates:
        """The items with the largest products. A caller's own list of allowed items is searched exactly."""
        excluded = allowed.excluded
        per_item = min(self.shortlist, _SHORTLIST) if self.feeds_ranker else self.shortlist
        wanted = max(self.shortlist * 10, per_item * k) + (
            0 if excluded is None else int(excluded.lengths.max(initial=0))
        )
        choices = self.searched if allowed.items is None else len(allowed.items)
        is_narrow = allowed.items is not None and (allowed.exact or choices <= _EXACT_ALLOWED)
        if self._quantized is None or is_narrow or 4 * wanted > choices or not len(queries):
            return top_by_product(
                queries, self.vectors[: self.searched] if allowed.items is None else self.vectors, k, allowed
            )
        found = Candidates.empty(len(queries), k)
        users_at_once = max(_RESCORED_VALUES // (wanted * self.vectors.shape[1]), 1)
        for first in range(0, len(queries), users_at_once):
            users = np.arange(first, min(first + users_at_once, len(queries)))
            shortlist = np.sort(self._shortlist(queries[users], wanted, allowed.items), 1)
            scores = torch.bmm(self.vectors[shortlist], queries[users, :, None])[:, :, 0].numpy()
            if excluded is not None:
                scores[excluded.take(users).holds(users[:, None] - first, shortlist)] = -np.inf
            order = np.argsort(-scores, 1, kind="stable")[:, :k]
            found.items[users] = np.take_along_axis(shortlist, order, 1)
            found.scores[users] = np.take_along_axis(scores, order, 1)
        found.items[found.scores == -np.inf] = NO_ITEM
        return found

    def recall(self, queries: Tensor, k: int = 10) -> float:
        """The share of the exact top `k` that `top` finds."""
        found = self.top(queries, k, Allowed()).items
        exact = top_by_product(queries, self.vectors, k, Allowed()).items
        return float((found[:, :, None] == exact[:, None, :]).any(1).mean())

    def _shortlist(self, queries: Tensor, length: int, allowed: np.ndarray | None) -> np.ndarray:
        import faiss

        if allowed is None and self.searched == len(self.vectors):
            return np.asarray(self._scanner.search(_even(queries), length)[1])
        marks = np.zeros(len(self.vectors), bool)
        marks[slice(self.searched) if allowed is None else allowed] = True
        bits = np.packbits(marks, bitorder="little")
        selector = faiss.IDSelectorBitmap(len(bits), faiss.swig_ptr(bits))
        parameters = faiss.SearchParameters()
        parameters.sel = selector
        return np.asarray(self._scanner.search(_even(queries), length, params=parameters)[1])

    def _pack(self) -> None:
        import faiss

        self._quantized.reset()
        self._quantized.add_sa_codes(self._codes)
        self._scanner = faiss.IndexPQFastScan(self._quantized)


def _even(vectors: Tensor) -> np.ndarray:
    """Each code stands for two dimensions."""
    return np.ascontiguousarray(torch.nn.functional.pad(vectors, (0, vectors.shape[1] % 2)).numpy())
