"""The ranker's features from item attributes: a candidate's values, and how well they match the user's history."""

import numpy as np

from jagline.batches.events.encoder import EventEncoder
from jagline.trainer.retrieval.lists import EventLists, ItemLists
from jagline.trainer.retrieval.top_k import values_at

_MOST_COLUMNS = 8  # at most this many category columns are used, and as many numeric ones
_MOST_TAGS = 3  # the leading entries of a list column that are used
_MOST_EVENTS = 100  # the newest events of a history that are used
_DECAYS = (0.95, 0.5)  # an event's weight is multiplied by this for each later basket; each rate gives its own features
_VECTOR_WIDTH = 4  # a column of this many numbers or more is compared as a vector
_VALUES_AT_ONCE = 1 << 24


class AttributeFeatures:
    """Computes the features from the encoded item table, where schema inference has already typed each column."""

    def __init__(self, encoder: EventEncoder) -> None:
        self._categories: list[np.ndarray] = []  # [items, tags] each, with codes from 1 and 0 for none
        self._numbers: list[np.ndarray] = []  # [items, width] each
        columns = set(encoder.catalogue.table.column_names[1:])
        if not columns:
            return
        layout = encoder.layout
        items = encoder.items
        tags = [
            items.columns["one_hot"][:, [index]]
            for index, field in enumerate(layout.one_hot)
            if field.column in columns
        ]
        for field, lists in zip(layout.multi_hot, items.multi_hot, strict=True):
            if field.column in columns:
                positions = lists.offsets[:-1, None] + np.arange(_MOST_TAGS)
                ids = np.append(lists.arrays["ids"], 0)  # a position past the end of its list reads this 0
                tags.append(ids[np.where(positions < lists.offsets[1:, None], positions, -1)])
        self._categories = list(map(_codes, tags[:_MOST_COLUMNS]))
        parts = np.split(items.columns["dense"], np.cumsum(list(layout.dense.values())), axis=1)
        numbers = [part for column, part in zip(layout.dense, parts, strict=False) if column in columns and part.size]
        self._numbers = numbers[:_MOST_COLUMNS]

    def __call__(self, histories: EventLists, candidates: np.ndarray) -> list[np.ndarray]:
        """Returns the features, each an array of [users, candidates]."""
        if not (self._categories or self._numbers):
            return []
        features: list[np.ndarray] = []
        histories = histories.last(_MOST_EVENTS)
        for decay in _DECAYS:
            weights = histories.weights * decay**histories.ages
            user_totals = np.maximum(np.bincount(histories.owners, weights, len(histories)), 1e-9)
            shares = weights / user_totals[histories.owners]
            features += [np.sqrt(_matching_share(codes, histories, shares, candidates)) for codes in self._categories]
            for values in self._numbers:
                user_means = histories.weighted(shares, len(values)) @ values
                features.append(_closeness(values, user_means, candidates))
        return features + [values[candidates, 0] for values in self._numbers if values.shape[1] < _VECTOR_WIDTH]


def _codes(ids: np.ndarray) -> np.ndarray:
    """Renumbers the IDs with small positive codes.

    An ID of 0 or less is a missing or rare value, and becomes 0, which matches nothing.
    """
    return np.where(ids > 0, np.unique(ids, return_inverse=True)[1].reshape(ids.shape) + 1, 0).astype(np.int32)


def _matching_share(codes: np.ndarray, histories: EventLists, shares: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Returns the share of the user's history that has each candidate's value, summed over the candidate's tags."""
    tags = codes.shape[1]
    history_codes = codes[histories.items].ravel()
    candidate_codes = codes[candidates].reshape(len(candidates), -1)
    code_count = max(history_codes.max(initial=0), candidate_codes.max(initial=0)) + 1
    profiles = ItemLists(histories.offsets * tags, history_codes).weighted(
        np.repeat(shares, tags) * (history_codes > 0), code_count
    )
    return np.asarray(values_at(profiles, candidate_codes).reshape(*candidates.shape, tags).sum(2))


def _closeness(values: np.ndarray, means: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Compares each candidate with its user's mean: by absolute difference for numbers, by cosine for vectors."""
    if values.shape[1] < _VECTOR_WIDTH:
        return np.asarray(np.abs(values[candidates, 0] - means[:, :1]))
    cosines = np.zeros(candidates.shape, np.float32)
    users_at_once = max(_VALUES_AT_ONCE // (candidates.shape[1] * values.shape[1]), 1)
    for start in range(0, len(candidates), users_at_once):
        users = slice(start, start + users_at_once)
        vectors = values[candidates[users]]
        norms = np.linalg.norm(vectors, axis=2) * np.linalg.norm(means[users], axis=1, keepdims=True)
        cosines[users] = (vectors @ means[users, :, None])[:, :, 0] / np.maximum(norms, 1e-9)
    return cosines
