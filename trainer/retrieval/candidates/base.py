"""The interface of every candidate source, and two base classes for sources that learn without gradients."""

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

_EVENTS_PER_BLOCK = 1 << 13  # about how many events of histories a sparse source scores at once


class CandidateSource(ABC):
    """A fitted model that proposes items for users, however it was trained. Items are rows of the catalogue."""

    @abstractmethod
    def top_k(self, queries: Queries, k: int, allowed: Allowed) -> Candidates:
        """Returns each user's best `k` items.

        Args:
            queries: The users. `queries.histories` holds their events, oldest first.
            k: How many items to return for each user. A list may be shorter.
            allowed: The items that may be returned. `allowed.permits(candidates)` tests an array of them.
        """

    @abstractmethod
    def score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        """Returns the score of each of the `candidates`, in an array of their shape.

        Args:
            queries: The users.
            candidates: An array of [users, items per user]. Padding is -1, and must score -inf.
        """

    @abstractmethod
    def similar(self, items: np.ndarray, k: int, allowed: Allowed) -> Candidates:
        """Returns the `k` items that are most like each of `items`.

        Args:
            items: One item for each list to return.
            k: How many items to return for each. A list may be shorter.
            allowed: The items that may be returned.
        """

    def features(self, queries: Queries, candidates: np.ndarray) -> list[np.ndarray]:
        """Describes the candidates to a pipeline's ranker. By default, the features come from `score`.

        Args:
            queries: The users.
            candidates: An array of [users, items per user]. The first 100 columns are always the candidates that the
                user gets when a request sets no rule, so a feature may compare an item with the best of those.

        Returns:
            A fixed number of features, each a finite array of the candidates' shape.
        """
        scores = np.where(candidates == NO_ITEM, 0, self.score(queries, candidates))
        return [np.arcsinh(scores), share_of_best(scores)]

    def user_vectors(self, queries: Queries) -> "Tensor":
        """Returns a [users, dim] tensor, whose dot products with the item vectors are the scores.

        Raises:
            UserError: If the source has no vectors, which is the default.
        """
        raise self._no_vectors()

    def item_vectors(self) -> "Tensor":
        """Returns an [items, dim] tensor.

        Raises:
            UserError: If the source has no vectors, which is the default.
        """
        raise self._no_vectors()

    def _no_vectors(self) -> UserError:
        return UserError(f"A {type(self).__name__} model has no vectors. Leave model.name unset, or name a head.")


def share_of_best(scores: np.ndarray) -> np.ndarray:
    """Divides each score by the largest magnitude among its user's default candidates.

    That makes the scores of short and long histories comparable.
    """
    best = np.abs(scores[:, :CANDIDATES]).max(1, keepdims=True, initial=0)
    return np.asarray(np.clip(scores / np.maximum(best, 1e-9), -1, 1))


@dataclass(frozen=True)
class TrainingEvents:
    """What a counted source is fitted on."""

    catalogue: Catalogue
    memory: int  # the bytes of working memory that fitting may use, beyond its input and its result
    histories: EventLists  # each user's events; here, `ages` are exact counts of later baskets
    # For each event, the share of the whole log that came after it. None if users' times cannot be compared.
    lateness: np.ndarray | None


class SourceOptions(BaseModel):
    """The base class of a candidate source's options.

    It is a Pydantic model, whose fields are the config keys under `model.options`. Unknown keys are refused. Define a
    subclass named `Options` inside the source's class.

    Example:
        ```python
        from pydantic import Field

        from jagline.trainer import SourceOptions


        class Options(SourceOptions):
            recent: int = Field(2, ge=1, description="How many of a user's newest events count.")


        assert Options(recent=5).recent == 5
        ```
    """

    model_config = ConfigDict(extra="forbid", frozen=True)


class CountedSource(CandidateSource):
    """The base class of a candidate source that is counted or solved in one pass, with no gradients.

    A subclass writes `fit`, `top_k`, `score` and `similar`. If it scores only a few items for each user, `SparseSource`
    is less work. Train it with `model.name=module:Class`, or add it to a pipeline with `events.sources`.

    Attributes:
        Options: The class of the source's options.
        arrays: What `fit` returned, which is all that the source has learned.
        catalogue: The items. An item is identified by its row there, and the most popular comes first.
        options: An instance of `Options`.

    Example:
        ```python
        import numpy as np

        from jagline.trainer import Candidates, CountedSource


        class LastSeen(CountedSource):
            # Recommends the items that most often end a history.
            @classmethod
            def fit(cls, events, options):
                last_items = events.histories.last(1).items
                return {"counts": np.bincount(last_items, minlength=len(events.catalogue))}

            def score(self, queries, candidates):
                return np.where(candidates < 0, -np.inf, self.arrays["counts"][candidates])

            def top_k(self, queries, k, allowed):
                items = np.tile(np.arange(len(self.catalogue)), (len(queries), 1))
                scores = np.where(allowed.permits(items), self.score(queries, items), -np.inf)
                best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
                scores = np.take_along_axis(scores, best, axis=1)
                return Candidates(np.where(scores == -np.inf, -1, best), scores)

            def similar(self, items, k, allowed):
                return Candidates.empty(len(items), k)
        ```
    """

    Options: ClassVar[type[SourceOptions]] = SourceOptions

    def __init__(self, arrays: Arrays, catalogue: Catalogue, options: Any) -> None:
        self.arrays = arrays
        self.catalogue = catalogue
        self.options = options

    @classmethod
    @abstractmethod
    def fit(cls, events: TrainingEvents, options: Any) -> Arrays:
        """Learns from the training events. It runs on rank 0 only.

        Args:
            events: `events.histories` holds each user's events, oldest first. `events.catalogue` holds the items, and
                `events.memory` is the bytes of working memory that fitting may use.
            options: An instance of `Options`.

        Returns:
            NumPy arrays of numbers, by name. Runs and bundles store them, and they become `self.arrays`.
        """

    def carried_into(self, arrays: Arrays, rows: np.ndarray) -> Arrays:
        """Carries what this source knows into a warm start's new source. By default, nothing is carried.

        Args:
            arrays: What `fit` returned for the new log.
            rows: For each of this source's items, its row in the new catalogue, or -1.

        Returns:
            The arrays of the new source.
        """
        return arrays

    @classmethod
    def checked_options(cls, given: Mapping[str, Any]) -> SourceOptions:
        """Returns `model.options` as an instance of `Options`.

        Raises:
            UserError: For a key or a value that `Options` does not accept.
        """
        try:
            return cls.Options.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            choices = ", ".join(cls.Options.model_fields) or "none"
            key = ".".join(map(str, first["loc"]))
            raise UserError(f"model.options.{key}: {first['msg']}. The source's options are: {choices}.") from None


class SparseSource(CountedSource):
    """The base class of a counted source that scores only a few items for each history.

    A subclass writes `fit` and `scores`. Finding the top k, applying rules and finding similar items follow from those.

    Example:
        ```python
        import numpy as np
        import scipy.sparse

        from jagline.trainer import SparseSource


        class Followers(SparseSource):
            # Recommends the items that came right after the user's last item in other histories.

            @classmethod
            def fit(cls, events, options):
                items = events.histories.items
                users = events.histories.owners
                same_user = users[:-1] == users[1:]
                return {"before": items[:-1][same_user], "after": items[1:][same_user]}

            def scores(self, histories):
                size = len(self.catalogue)
                pairs = self.arrays["before"], self.arrays["after"]
                followers = scipy.sparse.csr_array((np.ones(len(pairs[0])), pairs), (size, size))
                return histories.last(1).matrix(size) @ followers
        ```
    """

    @abstractmethod
    def scores(self, histories: EventLists) -> scipy.sparse.csr_array:
        """Scores items for a batch of histories.

        Args:
            histories: Each user's events, oldest first.

        Returns:
            A sparse matrix of [histories, items]. Only its stored entries are candidates.
        """

    def top_k(self, queries: Queries, k: int, allowed: Allowed) -> Candidates:
        return self._top(queries.histories, k, allowed)

    def similar(self, items: np.ndarray, k: int, allowed: Allowed) -> Candidates:
        return self._top(EventLists.of_one_each(items), k, allowed)

    def score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        scores = np.zeros(candidates.shape, np.float32)
        for users, histories in history_blocks(queries.histories):
            scores[users] = values_at(self._summed_scores(histories), candidates[users])
        return np.where(candidates == NO_ITEM, -np.inf, scores)

    def _top(self, histories: EventLists, k: int, allowed: Allowed) -> Candidates:
        candidates = Candidates.empty(len(histories), k)
        for users, block in history_blocks(histories):
            best = top_of_sparse(self._summed_scores(block), k, allowed.of_users(users))
            candidates.items[users] = best.items
            candidates.scores[users] = best.scores
        return candidates

    def _summed_scores(self, histories: EventLists) -> scipy.sparse.csr_array:
        """Returns `scores` as a CSR matrix with at most one entry for each user and item."""
        scores = scipy.sparse.csr_array(self.scores(histories))
        scores.sum_duplicates()
        return scores


def history_blocks(histories: EventLists) -> Iterator[tuple[np.ndarray, EventLists]]:
    """Yields the indices and the histories of a few users at a time.

    The size of the scores grows with the number of events, so each block has about the same number.
    """
    blocks = histories.offsets[:-1] // _EVENTS_PER_BLOCK
    for users in np.split(np.arange(len(histories)), np.flatnonzero(np.diff(blocks)) + 1):
        if len(users):
            yield users, histories if len(users) == len(histories) else histories.take(users)
