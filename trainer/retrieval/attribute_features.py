"""What the ranker is told of a candidate's attributes: their values, and how well they match the user's history."""

import numpy as np

from jagline.batches.events.encoder import EventEncoder
from jagline.trainer.retrieval.lists import EventLists, ItemLists
from jagline.trainer.retrieval.top_k import values_at

_MOST_COLUMNS = 8  # of categories, and again of numbers and vectors
_MOST_TAGS = 3  # of a list
_MOST_EVENTS = 100
_DECAYS = (0.95, 0.5)  # what a basket keeps of its weight with each later one
_VECTOR_WIDTH = 4  # from which a column's numbers are compared as one vector
_VALUES_AT_ONCE = 1 << 24


class AttributeFeatures:
    """It reads the items as the head does, so that schema inference has already decided what each column is."""

    def __init__(self, encoder: EventEncoder) -> None:
        self._categories: list[np.ndarray] = []  # [items, tags] each, with codes from 1 and 0 for none
        self._numbers: list[np.ndarray] = []  # [items, width] each
        columns = set(encoder.catalogue.table.column_names[1:])
        if not columns:
            return
        layout = encoder.layout
        items = encoder.items
        tags = [items.columns["one_hot"][:, [n]] for n, field in enumerate(layout.one_hot) if field.column in columns]
        for field, lists in zip(layout.multi_hot, items.multi_hot, strict=True):
            if field.column in columns:
                places = lists.offsets[:-1, None] + np.arange(_MOST_TAGS)
                ids = np.append(lists.arrays["ids"], 0)
                tags.append(ids[np.where(places < lists.offsets[1:, None], places, -1)])
        self._categories = list(map(_codes, tags[:_MOST_COLUMNS]))
        parts = np.split(items.columns["dense"], np.cumsum(list(layout.dense.values())), axis=1)
        numbers = [part for column, part in zip(layout.dense, parts, strict=False) if column in columns and part.size]
        self._numbers = numbers[:_MOST_COLUMNS]

    def __call__(self, histories: EventLists, candidates: np.ndarray) -> list[np.ndarray]:
        found: list[np.ndarray] = []
        histories = histories.last(_MOST_EVENTS)
        for decay in _DECAYS if self._categories or self._numbers else ():
            weights = histories.weights * decay**histories.ages
            shares = (
                weights / np.maximum(np.bincount(histories.owners, weights, len(histories)), 1e-9)[histories.owners]
            )
            found += [np.sqrt(_matching(codes, histories, shares, candidates)) for codes in self._categories]
            for values in self._numbers:
                found.append(_closeness(values, histories.weighted(shares, len(values)) @ values, candidates))
        return found + [values[candidates, 0] for values in self._numbers if values.shape[1] < _VECTOR_WIDTH]


def _codes(ids: np.ndarray) -> np.ndarray:
    """Rows up to 0 stand for a missing or rare value, which matches nothing."""
    return np.where(ids > 0, np.unique(ids, return_inverse=True)[1].reshape(ids.shape) + 1, 0).astype(np.int32)


def _matching(codes: np.ndarray, histories: EventLists, shares: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """The share of the history that has a candidate's value, summed over the candidate's tags."""
    tags = codes.shape[1]
    had = codes[histories.items].ravel()
    wanted = codes[candidates].reshape(len(candidates), -1)
    values = max(had.max(initial=0), wanted.max(initial=0)) + 1
    profiles = ItemLists(histories.offsets * tags, had).weighted(np.repeat(shares, tags) * (had > 0), values)
    return np.asarray(values_at(profiles, wanted).reshape(*candidates.shape, tags).sum(2))


def _closeness(values: np.ndarray, means: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Between each candidate's values and its user's mean: the distance of numbers, or the cosine of vectors."""
    if values.shape[1] < _VECTOR_WIDTH:
        return np.asarray(np.abs(values[candidates, 0] - means[:, :1]))
    cosines = np.zeros(candidates.shape, np.float32)
    users_at_once = max(_VALUES_AT_ONCE // (candidates.shape[1] * values.shape[1]), 1)
    for start in range(0, len(candidates), users_at_once):
        users = slice(start, start + users_at_once)
        vectors = values[candidates[users]]
        lengths = np.linalg.norm(vectors, axis=2) * np.linalg.norm(means[users], axis=1, keepdims=True)
        cosines[users] = (vectors @ means[users, :, None])[:, :, 0] / np.maximum(lengths, 1e-9)
    return cosines
