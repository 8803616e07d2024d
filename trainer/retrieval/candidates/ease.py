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
    pruned_matrix,
    stored_matrix,
    user_item_matrix,
)

_MOST_SOLVED_ITEMS = 8192  # solving takes time in the cube of the items
_MOST_FACTORED_ITEMS = 50_000  # finding the factors' best products takes time in their square
_RANK = 256  # of the approximation that is used for a larger catalogue
# In a log without order, neither transitions nor a sequence model can help, so a better approximation is worth its
# time.
_RANK_WITHOUT_ORDER = 512
_POWER_ITERATIONS = 3
_BYTES_PER_FACTOR = 24  # for each item and rank, counting the copies that the factorisation makes
_SAMPLED_ABOVE_THRESHOLD = 20  # about how many of a row's wanted entries the sample that sets its threshold holds
_SMALLEST_WEIGHT = 1e-7
_USERS_AT_ONCE = 1 << 16

# Computes a slice of the rows of the item-to-item weight matrix, as a dense array.
WeightRows = Callable[[slice], np.ndarray]


class Ease(ItemToItem):
    """The solution is exact if the items' Gram matrix fits in memory.

    Otherwise it is a low-rank approximation, which covers the most popular items.
    """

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
            rows_of = _exact_weights(matrix, norms, options.penalty, events.memory)
        else:
            rows_of = _low_rank_weights(matrix, norms, options.penalty, events.memory, rank)

        def best_weights(block: slice) -> scipy.sparse.csr_array:
            if block.start >= covered:
                return scipy.sparse.csr_array((size - covered, size), dtype=np.float32)
            # One more is kept, since an item's weight for itself is among the largest, and is dropped afterwards.
            return _large_entries(rows_of(block), options.neighbours + 1, size)

        blocks = [*item_blocks(np.full(covered, covered // 4), events.memory), slice(covered, size)]
        return stored_matrix(pruned_matrix(blocks, best_weights, options.neighbours), events)


def _large_entries(rows: np.ndarray, wanted: int, width: int) -> scipy.sparse.csr_array:
    """Returns about the `2 * wanted` largest entries of each row, as a sparse matrix of this `width`.

    The threshold comes from a sample of the columns, which is cheaper than partitioning whole rows.
    """
    stride = max(min(wanted // _SAMPLED_ABOVE_THRESHOLD, rows.shape[1] // wanted), 1)
    sample = rows[:, ::stride]
    kth = max(sample.shape[1] - 2 * wanted // stride, 0)
    thresholds = np.maximum(np.partition(sample, kth, axis=1)[:, kth, None], _SMALLEST_WEIGHT)
    entries = np.flatnonzero(rows >= thresholds)
    offsets = np.searchsorted(entries, np.arange(len(rows) + 1) * rows.shape[1])
    return scipy.sparse.csr_array((rows.ravel()[entries], entries % rows.shape[1], offsets), (len(rows), width))


def _normalised(matrix: scipy.sparse.csr_array) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """Scales the [users, items] matrix in place, and returns it with the norm that each column was divided by.

    Long histories count less, and columns have similar norms, so that one penalty suits any log.
    """
    lengths = np.diff(matrix.indptr)
    matrix.data *= np.repeat(np.maximum(lengths, 1) ** -0.25, lengths)
    squares = np.bincount(matrix.indices, matrix.data**2, matrix.shape[1])
    typical = np.median(squares[squares > 0]) if squares.any() else 1
    norms = np.sqrt(squares + typical).astype(np.float32)
    matrix.data /= norms[matrix.indices]
    return matrix, norms


def _exact_weights(matrix: scipy.sparse.csr_array, norms: np.ndarray, penalty: float, memory: int) -> WeightRows:
    """Inverts the regularised Gram matrix by its Cholesky factor."""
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


def _low_rank_weights(
    matrix: scipy.sparse.csr_array, norms: np.ndarray, penalty: float, memory: int, rank: int
) -> WeightRows:
    """Approximates the weights from the Gram matrix's leading eigenvectors, which subspace iteration finds."""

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
