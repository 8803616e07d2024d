"""A trained head as a candidate source: users and items are vectors, and their dot product is the score."""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor

from jagline.batches.encode.block import Block
from jagline.trainer.retrieval.candidates.base import CandidateSource
from jagline.trainer.retrieval.item_index import ItemIndex
from jagline.trainer.retrieval.lists import CANDIDATES, NO_ITEM, Allowed, Candidates, Queries


class NeuralSource(CandidateSource):
    """Searches `index` with the users' vectors.

    `embed_users` makes those from a bundle's tables or, while the head trains, from the Engine's sharded ones.
    """

    def __init__(self, index: ItemIndex, embed_users: Callable[[Block], Tensor]) -> None:
        self.index = index
        self._embed_users = embed_users

    def top_k(self, queries: Queries, k: int, allowed: Allowed) -> Candidates:
        return self.index.top(self.user_vectors(queries), k, allowed)

    def score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        products = torch.bmm(self._vectors_of(candidates), self.user_vectors(queries)[:, :, None])
        return np.where(candidates == NO_ITEM, -np.inf, products[:, :, 0].cpu().numpy())

    def features(self, queries: Queries, candidates: np.ndarray) -> list[np.ndarray]:
        scores = self.score(queries, np.maximum(candidates, 0))
        behind_best = scores - scores[:, :CANDIDATES].max(1, keepdims=True)
        return [scores, behind_best, np.exp(np.minimum(behind_best, 0))]

    def similar(self, items: np.ndarray, k: int, allowed: Allowed) -> Candidates:
        return self.index.top(self._vectors_of(items), k, allowed)

    def user_vectors(self, queries: Queries) -> Tensor:
        if self not in queries.computed:
            queries.computed[self] = self._embed_users(queries.encoded)
        return cast(Tensor, queries.computed[self])

    def item_vectors(self) -> Tensor:
        return self.index.vectors

    def _vectors_of(self, items: np.ndarray) -> Tensor:
        return self.index.vectors[torch.from_numpy(items).to(self.index.vectors.device)]
