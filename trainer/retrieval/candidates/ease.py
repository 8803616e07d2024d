"""EASE (Steck 2019): a ridge regression of each item on all the others, solved in closed form."""

from collections.abc import Callable

import numpy as np
import scipy.linalg
import scipy.sparse
from pydantic import Field

from jagline.trainer.retrieval.candidates.base import Arrays, TrainingEvents
from jagline.trainer.retrieval.candidates.item_to_item import (
    ItemToItem,
    item_blocks,
    pruned,
    stored_matrix,
    user_item_matrix,
)

_MOST_SOLVED_ITEMS = 8192  # solving takes time in the cube of the items
_MOST_FACTORED_ITEMS = 50_000  # finding the factors' best products takes time in their square
_RANK = 256
_RANK_WITHOUT_ORDER = 512  # where no transitions or head can help, it is worth twice the time
_POWER_ITERATIONS = 3
_BYTES_PER_FACTOR = 24  # in the copies that finding them takes
_SAMPLED_ABOVE_BAR = 20
_SMALLEST_WEIGHT = 1e-7
_USERS_AT_ONCE = 1 << 16

# Gives these rows of the weights, as a dense array.
Rows = Callable[[slice], np.ndarray]


class Ease(ItemToItem):
    """Exact where the items' Gram matrix fits. Beyond that it has a low rank, and covers the most popular items."""

    forgetting = 0.5

    class Options(ItemToItem.Options):
        neighbours: int = Field(300, ge=1, le=10_000, description="The largest weights that each item keeps.")
        penalty: float = Field(2.0, ge=0.01, description="The L2 penalty, where an item's sum of squares is up to 1.")

    @classmethod
    def fit(cls, events: TrainingEvents, options: Options) -> Arrays:  # type: ignore[override]
        size = len(events.catalogue)
        is_exact = size <= _MOST_SOLVED_ITEMS and 8 * size**2 <= events.memory
        rank = _RANK if events.histories.ages.any() else _RANK_WITHOUT_ORDER
        covered = size if is_exact else min(size, _MOST_FACTORED_ITEMS, events.memory // (_BYTES_PER_FACTOR * rank))
        matrix, norms = _normalised(user_item_matrix(events)[:, :covered])
        if is_exact:
            rows_of = _solved(matrix, norms, options.penalty, events.memory)
        else:
            rows_of = _factored(matrix, norms, options.penalty, events.memory, rank)

        def best_weights(block: slice) -> scipy.sparse.csr_array:
            if block.start >= covered:
                return scipy.sparse.csr_array((size - covered, size), dtype=np.float32)
            return _large_entries(rows_of(block), options.neighbours + 1, size)  # an item's own weight is among them

        blocks = [*item_blocks(np.full(covered, covered // 4), events.memory), slice(covered, size)]
        return stored_matrix(pruned(blocks, best_weights, options.neighbours), events)


def _large_entries(rows: np.ndarray, wanted: int, width: int) -> scipy.sparse.csr_array:
    """About twice as many as are `wanted` of each row's largest, by a bar that a sample of the columns sets."""
    stride = max(min(wanted // _SAMPLED_ABOVE_BAR, rows.shape[1] // wanted), 1)
    sample = rows[:, ::stride]
    place = max(sample.shape[1] - 2 * wanted // stride, 0)
    entries = np.flatnonzero(rows >= np.maximum(np.partition(sample, place, axis=1)[:, place, None], _SMALLEST_WEIGHT))
    offsets = np.searchsorted(entries, np.arange(len(rows) + 1) * rows.shape[1])
    return scipy.sparse.csr_array((rows.ravel()[entries], entries % rows.shape[1], offsets), (len(rows), width))


def _normalised(matrix: scipy.sparse.csr_array) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """Long histories count less, and each item's column is divided by its norm, so that one penalty suits any log."""
    lengths = np.diff(matrix.indptr)
    matrix.data *= np.repeat(np.maximum(lengths, 1) ** -0.25, lengths)
    squares = np.bincount(matrix.indices, matrix.data**2, matrix.shape[1])
    typical = np.median(squares[squares > 0]) if squares.any() else 1
    norms = np.sqrt(squares + typical).astype(np.float32)
    matrix.data /= norms[matrix.indices]
    return matrix, norms


def _solved(matrix: scipy.sparse.csr_array, norms: np.ndarray, penalty: float, memory: int) -> Rows:
    size = matrix.shape[1]
    by_item = matrix.T.tocsr()
    gram = np.empty((size, size), np.float32)
    for block in item_blocks(np.full(size, size), memory // 2):
        gram[block] = (by_item[block] @ matrix).toarray()
    gram[np.diag_indices(size)] += penalty
    # LAPACK inverts in place, and fills in one triangle.
    factor, _ = scipy.linalg.lapack.spotrf(gram.T, overwrite_a=True)
    triangle, _ = scipy.linalg.lapack.spotri(factor, overwrite_c=True)
    scale = -norms / triangle.diagonal()
    return lambda block: np.ascontiguousarray((triangle[block] + triangle.T[block]) * scale / norms[block, None])


def _factored(matrix: scipy.sparse.csr_array, norms: np.ndarray, penalty: float, memory: int, rank: int) -> Rows:
    """From the Gram matrix's leading eigenvectors, which subspace iteration finds."""

    def times_gram(vectors: np.ndarray) -> np.ndarray:
        product = np.zeros_like(vectors)
        users_at_once = min(_USERS_AT_ONCE, memory // (16 * rank))
        for start in range(0, matrix.shape[0], users_at_once):
            users = matrix[start : start + users_at_once]
            product += users.T @ (users @ vectors)
        return product

    size = matrix.shape[1]
    basis = np.random.default_rng(0).standard_normal((size, min(rank, size)), np.float32)
    for _ in range(_POWER_ITERATIONS):
        basis = scipy.linalg.qr(times_gram(basis), mode="economic")[0]
    values, vectors = np.linalg.eigh(basis.T @ times_gram(basis))
    values = np.maximum(values, 0)
    factors = basis @ vectors * np.sqrt(values / (values + penalty))
    targets = np.ascontiguousarray((factors * (norms / (1 - (factors**2).sum(1)))[:, None]).T)
    return lambda block: factors[block] / norms[block, None] @ targets
