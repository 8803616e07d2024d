"""The item vectors of a bundle, searched exactly or, for a large catalogue, through Faiss."""

import logging
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagline.batches.encode.block import Ragged
from jagline.trainer.retrieval.top_k import Top, top_by_product

log = logging.getLogger("jagline")

EXACT_ITEMS = 100_000
_TRAINING_ITEMS = 20_000
_BITS = 4  # what Faiss scans in registers
_SHORTLIST = 40  # candidates per item asked for
_RESCORED_VALUES = 1 << 24


class ItemIndex:
    """Faiss scans 4-bit product codes for a shortlist, which the whole vectors then put in order.

    The stored form is plain arrays, since Faiss's own reader is not meant for files from elsewhere.
    """

    def __init__(self, vectors: Tensor, stored: Mapping[str, np.ndarray] | None = None, exact: bool = False) -> None:
        self.vectors, self.shortlist = vectors, int(stored["shortlist"][0]) if stored else _SHORTLIST
        self._quantized: Any = None
        if exact or len(vectors) <= EXACT_ITEMS:
            return
        if find_spec("faiss") is None:
            log.warning("Searching all %s items exactly. The `faiss` extra makes that faster.", f"{len(vectors):,}")
            return
        import faiss

        dim = vectors.shape[1] + vectors.shape[1] % 2
        self._quantized = faiss.IndexPQ(dim, dim // 2, _BITS, faiss.METRIC_INNER_PRODUCT)
        if stored:
            faiss.copy_array_to_vector(stored["centroids"], self._quantized.pq.centroids)
            self._quantized.is_trained, self._codes = True, stored["codes"].copy()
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
        changed, self.vectors = (vectors != self.vectors).any(1).nonzero()[:, 0], vectors
        if self._quantized is not None and len(changed):
            self._codes[changed.numpy()] = self._quantized.sa_encode(_even(vectors[changed]))
            self._pack()

    def top(self, queries: Tensor, k: int, seen: Ragged | None = None) -> Top:
        wanted = self.shortlist * max(k, 10) + (0 if seen is None else int(seen.lengths.max(initial=0)))
        if self._quantized is None or 4 * wanted > len(self.vectors) or not len(queries):
            return top_by_product(queries, self.vectors, k, seen)
        parts = []
        for rows in np.array_split(np.arange(len(queries)), -(-len(queries) * wanted * 64 // _RESCORED_VALUES)):
            shortlist = np.sort(self._scanner.search(_even(queries[rows]), wanted)[1], 1)
            scores = torch.bmm(self.vectors[shortlist], queries[rows, :, None])[:, :, 0].numpy()
            if seen is not None:
                own, bases = seen.take(rows), np.arange(len(rows)) * len(self.vectors)
                scores[np.isin(shortlist + bases[:, None], np.repeat(bases, own.lengths) + own.arrays["ids"])] = -np.inf
            order = np.argsort(-scores, 1, kind="stable")[:, :k]
            parts.append([np.take_along_axis(part, order, 1) for part in (shortlist, scores)])
        items, scores = map(np.concatenate, zip(*parts, strict=True))
        return np.where(scores == -np.inf, -1, items), scores

    def recall(self, queries: Tensor, k: int = 10) -> float:
        """The share of the exact top `k` that `top` finds."""
        found, exact = self.top(queries, k)[0], top_by_product(queries, self.vectors, k)[0]
        return float((found[:, :, None] == exact[:, None, :]).any(1).mean())

    def _pack(self) -> None:
        import faiss

        self._quantized.reset()
        self._quantized.add_sa_codes(self._codes)
        self._scanner = faiss.IndexPQFastScan(self._quantized)


def _even(vectors: Tensor) -> np.ndarray:
    """Each code stands for two dimensions."""
    return np.ascontiguousarray(torch.nn.functional.pad(vectors, (0, vectors.shape[1] % 2)).numpy())
