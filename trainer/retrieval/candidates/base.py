"""What every candidate source answers, and the two bases from which a source without gradients is written."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import scipy.sparse
from pydantic import BaseModel, ConfigDict, ValidationError

from jagline.batches.events.catalogue import Catalogue
from jagline.configs.common.errors import UserError
from jagline.trainer.retrieval.lists import CANDIDATES, NO_ITEM, Allowed, Candidates, EventLists, Queries
from jagline.trainer.retrieval.top_k import top_of_sparse, values_at

if TYPE_CHECKING:
    from torch import Tensor

Arrays = Mapping[str, np.ndarray]

_EVENTS_PER_BLOCK = 1 << 13  # of the histories that a sparse source scores at once


class CandidateSource(ABC):
    """A fitted model that turns queries into candidates, whatever trained it."""

    @abstractmethod
    def top_k(self, queries: Queries, k: int, allowed: Allowed) -> Candidates:
        """Each user's best `k` of the `allowed` items. A list may be shorter."""

    @abstractmethod
    def score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        """The score of each of `candidates`, which is [users, items per user]. `NO_ITEM` scores -inf."""

    @abstractmethod
    def similar(self, items: np.ndarray, k: int, allowed: Allowed) -> Candidates:
        """For each of `items`, the `k` of the `allowed` ones that are most like it."""

    def features(self, queries: Queries, candidates: np.ndarray) -> list[np.ndarray]:
        """What the ranker is told of `candidates`: a fixed number of finite arrays, each of their shape.

        The first `CANDIDATES` columns are always those that the user gets under no rule.
        """
        scores = np.where(candidates == NO_ITEM, 0, self.score(queries, candidates))
        return [np.arcsinh(scores), share_of_best(scores)]

    def user_vectors(self, queries: Queries) -> "Tensor":
        """[users, dim], whose products with the item vectors are the scores."""
        raise self._no_vectors()

    def item_vectors(self) -> "Tensor":
        """[items, dim]."""
        raise self._no_vectors()

    def _no_vectors(self) -> UserError:
        return UserError(f"A {type(self).__name__} model has no vectors. Leave model.name unset, or name a head.")


def share_of_best(scores: np.ndarray) -> np.ndarray:
    """Each score over its user's largest under no rule, which makes short and long histories comparable."""
    best = np.abs(scores[:, :CANDIDATES]).max(1, keepdims=True, initial=0)
    return np.asarray(np.clip(scores / np.maximum(best, 1e-9), -1, 1))


@dataclass(frozen=True)
class TrainingEvents:
    """What a counted source is fitted on."""

    catalogue: Catalogue
    memory: int  # the bytes that fitting may work in, beside its input and its result
    histories: EventLists  # each user's events. Their `ages` count baskets exactly
    lateness: np.ndarray | None  # for each event, the share of all that came later; None without a shared clock


class SourceOptions(BaseModel):
    """The base of a source's config class, whose fields are the keys under `model.options`."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class CountedSource(CandidateSource):
    """A source that is counted or solved in one go. All that it learns is the arrays that `fit` returns."""

    Options: ClassVar[type[SourceOptions]] = SourceOptions

    def __init__(self, arrays: Arrays, catalogue: Catalogue, options: Any) -> None:
        self.arrays = arrays
        self.catalogue = catalogue
        self.options = options

    @classmethod
    @abstractmethod
    def fit(cls, events: TrainingEvents, options: Any) -> Arrays:
        """The numeric arrays that runs and bundles store, and that the constructor is then given."""

    def carried_into(self, arrays: Arrays, rows: np.ndarray) -> Arrays:
        """For a warm start: the newly fitted `arrays`, with what this source knows beyond them.

        `rows` has each of this source's items as a row of the new catalogue, or -1.
        """
        return arrays

    @classmethod
    def checked_options(cls, given: Mapping[str, Any]) -> SourceOptions:
        """`model.options` as an instance of `Options`. Raises `UserError` for a key or value that it does not take."""
        try:
            return cls.Options.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            choices = ", ".join(cls.Options.model_fields) or "none"
            key = ".".join(map(str, first["loc"]))
            raise UserError(f"model.options.{key}: {first['msg']}. The source's options are: {choices}.") from None


class SparseSource(CountedSource):
    """A counted source that scores a few items for each history. Subclasses write `fit` and `scores`."""

    @abstractmethod
    def scores(self, histories: EventLists) -> scipy.sparse.csr_array:
        """[histories, items]. Only the stored entries are candidates."""

    def top_k(self, queries: Queries, k: int, allowed: Allowed) -> Candidates:
        return self._top(queries.histories, k, allowed)

    def similar(self, items: np.ndarray, k: int, allowed: Allowed) -> Candidates:
        return self._top(EventLists.of_one_each(items), k, allowed)

    def score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        found = np.zeros(candidates.shape, np.float32)
        for users, histories in blocks_of(queries.histories):
            found[users] = values_at(self._summed_scores(histories), candidates[users])
        return np.where(candidates == NO_ITEM, -np.inf, found)

    def _top(self, histories: EventLists, k: int, allowed: Allowed) -> Candidates:
        found = Candidates.empty(len(histories), k)
        for users, block in blocks_of(histories):
            best = top_of_sparse(self._summed_scores(block), k, allowed.of_users(users))
            found.items[users] = best.items
            found.scores[users] = best.scores
        return found

    def _summed_scores(self, histories: EventLists) -> scipy.sparse.csr_array:
        """With one entry for each user and item."""
        scores = scipy.sparse.csr_array(self.scores(histories))
        scores.sum_duplicates()
        return scores


def blocks_of(histories: EventLists) -> Iterator[tuple[np.ndarray, EventLists]]:
    """A few users at a time, by their numbers. Scores grow with the events, so each block has about as many."""
    blocks = histories.offsets[:-1] // _EVENTS_PER_BLOCK
    for users in np.split(np.arange(len(histories)), np.flatnonzero(np.diff(blocks)) + 1):
        if len(users):
            yield users, histories if len(users) == len(histories) else histories.take(users)
