"""The searches for each user's best items, against a sort of all of them."""

import numpy as np
import pytest
import scipy.sparse
import torch

from jagline.batches.encode.arrays import offsets_of
from jagline.trainer.retrieval import top_k
from jagline.trainer.retrieval.lists import Allowed, ItemLists

USERS = 23
ITEMS = 70


def rules(random):
    seen = [random.integers(0, ITEMS, random.integers(0, 30)) for _ in range(USERS)]
    items = np.flatnonzero(random.random(ITEMS) < 0.4) if random.random() < 0.5 else None
    return Allowed(items, ItemLists(offsets_of(np.array(list(map(len, seen)))), np.concatenate(seen))), seen


def sorted_lists(scores, k, allowed, seen):
    """NaN marks an item that is no candidate."""
    items = range(ITEMS) if allowed.items is None else allowed.items.tolist()
    return [
        sorted((i for i in items if i not in had and not np.isnan(row[i])), key=lambda i: (-row[i], i))[:k]
        for row, had in zip(scores, seen, strict=True)
    ]


def as_lists(found):
    return [row[row >= 0].tolist() for row in found.items]


@pytest.mark.parametrize("seed", range(8))
def test_products_in_blocks(seed, monkeypatch):
    monkeypatch.setitem(top_k._BLOCK_SIZES, "cpu", top_k._BlockSize(5, 60))
    random = np.random.default_rng(seed)
    queries, vectors = torch.from_numpy(random.normal(size=(USERS + ITEMS, 6))).float().split([USERS, ITEMS])
    (allowed, seen) = rules(random)
    k = int(random.integers(1, ITEMS))
    expected = sorted_lists((queries @ vectors.T).numpy(), k, allowed, seen)
    assert as_lists(top_k.top_by_product(queries, vectors, k, allowed)) == expected


@pytest.mark.parametrize("seed", range(8))
def test_sparse_scores_with_ties(seed):
    random = np.random.default_rng(seed)
    scores = random.integers(1, 5, (USERS, ITEMS)) * (random.random((USERS, ITEMS)) < random.random((USERS, 1)))
    (allowed, seen) = rules(random)
    k = int(random.integers(1, 20))
    expected = sorted_lists(np.where(scores, scores, np.nan), k, allowed, seen)
    assert as_lists(top_k.top_of_sparse(scipy.sparse.csr_array(scores), k, allowed)) == expected
