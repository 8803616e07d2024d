"""A view turns one column of the item table into unit vectors, whose dot products say how alike items are in it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import scipy.sparse

from jagline.batches.encode import arrays, numeric
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.encode.tokens import Tokens
from jagline.batches.events.encoder import EventEncoder
from jagline.batches.features.registry import features_of
from jagline.batches.features.text import Text
from jagline.batches.keys.hashing import mix

Vectors: TypeAlias = scipy.sparse.csr_array | np.ndarray

_TERMS = 1 << 20  # the number of buckets that tokens are hashed into
_KNOTS = 8  # the number of quantiles between which a number is interpolated
_FITTED_VECTORS = 20_000  # whitening is fitted on at most this many vectors
_SHRINKAGE = 0.5  # whitening adds this share of the mean variance to that of each direction
_ORDER = ("text", "vector", "id", "number", "time")  # feature types, the most informative first


class View(ABC):
    """Maps a column's values to vectors. A missing value becomes a vector of zeros."""

    def __init__(self, column: str) -> None:
        self.column = column

    @abstractmethod
    def fit(self, values: pa.Array) -> Vectors:
        """Learns the column's distribution from these items' values, and returns their vectors."""

    @abstractmethod
    def __call__(self, values: pa.Array) -> Vectors: ...


class TermView(View):
    """Maps words, n-grams, categories or tags to sparse vectors.

    Each term counts once, by its inverse document frequency.
    """

    def __init__(self, column: str, terms_of: Callable[[pa.Array], Tokens]) -> None:
        super().__init__(column)
        self._terms_of = terms_of

    def fit(self, values: pa.Array) -> Vectors:
        terms = self._terms(values)
        self._weights = np.log((len(values) + 2) / (np.bincount(terms.indices, minlength=_TERMS) + 1), dtype=np.float32)
        return self._weighted(terms)

    def __call__(self, values: pa.Array) -> Vectors:
        return self._weighted(self._terms(values))

    def _terms(self, values: pa.Array) -> scipy.sparse.csr_array:
        keys, owners = self._terms_of(values)
        offsets = arrays.offsets_of(np.bincount(owners, minlength=len(values))).astype(np.int32)
        parts = np.ones(len(keys), np.float32), (keys % np.uint64(_TERMS)).astype(np.int32), offsets
        terms = scipy.sparse.csr_array(parts, (len(values), _TERMS))
        terms.sum_duplicates()
        return terms

    def _weighted(self, terms: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
        weights = self._weights[terms.indices]
        owners = np.repeat(np.arange(terms.shape[0]), np.diff(terms.indptr))
        terms.data = (weights / np.sqrt(np.bincount(owners, weights**2))[owners]).astype(np.float32)
        return terms


class VectorView(View):
    """Whitens dense vectors. Otherwise the few directions in which all items vary would hide the informative ones."""

    def __init__(self, column: str, vectors_of: Callable[[pa.Array], np.ndarray]) -> None:
        super().__init__(column)
        self._vectors_of = vectors_of

    def fit(self, values: pa.Array) -> Vectors:
        vectors = np.nan_to_num(self._vectors_of(values))
        sample = vectors[vectors.any(1)][:_FITTED_VECTORS].astype(np.float64)
        self._mean = sample.sum(0) / max(len(sample), 1)
        variances, directions = np.linalg.eigh((sample - self._mean).T @ (sample - self._mean))
        scales = np.sqrt(np.maximum(variances, 0) + _SHRINKAGE * variances.mean())
        self._whitening = (directions / scales if scales.all() else directions).astype(np.float32)
        return self._whitened(vectors)

    def __call__(self, values: pa.Array) -> Vectors:
        return self._whitened(np.nan_to_num(self._vectors_of(values)))

    def _whitened(self, vectors: np.ndarray) -> np.ndarray:
        centred = (vectors - self._mean) * vectors.any(1, keepdims=True)
        return _unit_length(centred.astype(np.float32) @ self._whitening)


class NumberView(View):
    """Splits a number's weight between the two quantiles around it, so that only close numbers are alike."""

    def __init__(self, column: str, numbers_of: Callable[[pa.Array], np.ndarray]) -> None:
        super().__init__(column)
        self._numbers_of = numbers_of

    def fit(self, values: pa.Array) -> Vectors:
        numbers = self._numbers_of(values)
        present = numbers[~np.isnan(numbers)]
        self._knots = np.unique(np.quantile(present, np.linspace(0, 1, _KNOTS))) if len(present) else np.zeros(1)
        return self(values)

    def __call__(self, values: pa.Array) -> Vectors:
        positions = np.interp(self._numbers_of(values), self._knots, np.arange(len(self._knots)))
        return _unit_length(np.nan_to_num(np.maximum(1 - np.abs(positions[:, None] - np.arange(_KNOTS)), 0)))


def views_of(encoder: EventEncoder) -> Iterator[View]:
    """Yields an unfitted view for each item column that the model reads, the most informative types first."""
    columns = encoder.catalogue.table.column_names[1:]
    features = [feature for feature in features_of(encoder.config).values() if feature.column in columns]
    for kind in _ORDER:
        for feature in (feature for feature in features if feature.config.type == kind):
            if isinstance(feature, Text):
                yield TermView(feature.column, partial(feature.tokens, statistics=encoder.statistics))
                if feature.config.encoder:
                    yield VectorView(feature.column, partial(feature.vectors, statistics=encoder.statistics))
            elif kind == "vector":
                yield VectorView(feature.column, partial(numeric.vectors, length=feature.dense_width))
            elif kind == "id":
                yield TermView(feature.column, _id_terms)
            else:
                yield NumberView(feature.column, _seconds if kind == "time" else arrays.floats)


def _id_terms(values: pa.Array) -> Tokens:
    owners = np.arange(len(values))
    if arrays.is_list(values.type):
        values, lengths, _ = arrays.ListCutter(None).cut(values)
        owners = np.repeat(owners, lengths)
    keys, present = canonical_keys(values)
    kept = slice(None) if present is None else present
    return Tokens(mix(keys[kept]), owners[kept])


def _seconds(values: pa.Array) -> np.ndarray:
    seconds, present = arrays.seconds(values)
    return seconds.astype(np.float64) if present is None else np.where(present, seconds, np.nan)


def _unit_length(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12), np.float32)


def stacked(parts: list[Vectors]) -> Vectors:
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else scipy.sparse.vstack(parts, "csr")


def transposed(vectors: Vectors) -> Vectors:
    """Returns the vectors in the layout for the right side of a product. For terms, that is an inverted index."""
    return vectors.T if isinstance(vectors, np.ndarray) else vectors.T.tocsr()


def dense(product: Vectors) -> np.ndarray:
    return product if isinstance(product, np.ndarray) else product.toarray()


def products(first: Vectors, second: Vectors) -> np.ndarray:
    """Returns the dot product of each of `first` with each of `second`, for a few of each.

    Sparse vectors are first narrowed to the terms that `second` has, so the cost does not grow with the number of
    buckets.
    """
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return np.asarray(first @ second.T)
    terms, second_columns = np.unique(second.indices, return_inverse=True)
    first_columns = np.searchsorted(terms, first.indices)
    # The terms that `second` lacks all go to one extra column, in which it has nothing.
    first_columns[np.append(terms, -1)[first_columns] != first.indices] = len(terms)
    left = scipy.sparse.csr_array((first.data, first_columns, first.indptr), (first.shape[0], len(terms) + 1))
    right = scipy.sparse.csr_array((second.data, second_columns, second.indptr), (second.shape[0], len(terms) + 1))
    return np.asarray((left @ right.T).toarray())
