"""What every candidate source answers, and the two bases from which a source without gradients is written."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import scipy.sparse
from pydantic import BaseModel, ConfigDict, ValidationError

from jagline.batches.encode.arrays import ListCutter, offsets_of
from jagline.batches.events.catalogue import Catalogue
from jagline.batches.events.examples import HISTORY
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.trainer.retrieval.lists import NO_ITEM, Allowed, Candidates, ItemLists, Queries
from jagline.trainer.retrieval.top_k import top_of_sparse

if TYPE_CHECKING:
    from torch import Tensor

Arrays = Mapping[str, np.ndarray]

_WINDOWS_PER_CHUNK = 1 << 15
_EVENTS_PER_BLOCK = 1 << 14  # of the histories that a sparse source scores at once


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

    def user_vectors(self, queries: Queries) -> "Tensor":
        """[users, dim], whose products with the item vectors are the scores."""
        raise self._no_vectors()

    def item_vectors(self) -> "Tensor":
        """[items, dim]."""
        raise self._no_vectors()

    def _no_vectors(self) -> UserError:
        return UserError(f"A {type(self).__name__} model has no vectors. Train sasrec, hstu or two_tower for those.")


@dataclass(frozen=True)
class TrainingEvents:
    """What a counted source is fitted on."""

    catalogue: Catalogue
    memory: int  # the bytes that fitting may work in, beside its input and its result
    _rows: Source
    _most_events: int | None = None

    def windows(self) -> Iterator[ItemLists]:
        """The training histories, oldest first, a few thousand at a time.

        Long ones come in pieces of `events.max_length` + 1 events, which overlap by one.
        """
        events = 0
        for group in self._rows.row_groups:
            for chunk in self._rows.read(group, [HISTORY], _WINDOWS_PER_CHUNK):
                keys, lengths, _ = ListCutter(None).cut(chunk.column(0))
                yield ItemLists(offsets_of(lengths), self.catalogue.rows_of(keys.to_numpy()))
                events += len(keys)
                # Users lie in the order of their keys' buckets, so the first are a fair sample.
                if self._most_events is not None and events >= self._most_events:
                    return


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
    def scores(self, histories: ItemLists) -> scipy.sparse.csr_array:
        """[histories, items]. Only the stored entries are candidates."""

    def top_k(self, queries: Queries, k: int, allowed: Allowed) -> Candidates:
        return self._top(queries.histories, k, allowed)

    def similar(self, items: np.ndarray, k: int, allowed: Allowed) -> Candidates:
        return self._top(ItemLists.of_one_each(items), k, allowed)

    def score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        found = np.zeros(candidates.shape, np.float32)
        for users, scores in self._scored_blocks(queries.histories):
            pairs = np.arange(len(users))[:, None], np.maximum(candidates[users], 0)
            found[users] = scores[pairs].toarray()
        return np.where(candidates == NO_ITEM, -np.inf, found)

    def _top(self, histories: ItemLists, k: int, allowed: Allowed) -> Candidates:
        found = Candidates.empty(len(histories), k)
        for users, scores in self._scored_blocks(histories):
            excluded = None if allowed.excluded is None else allowed.excluded.take(users)
            best = top_of_sparse(scores, k, Allowed(allowed.items, excluded))
            found.items[users] = best.items
            found.scores[users] = best.scores
        return found

    def _scored_blocks(self, histories: ItemLists) -> Iterator[tuple[np.ndarray, scipy.sparse.csr_array]]:
        """The scores grow with the events, so a block has about the same number of those."""
        blocks = histories.offsets[:-1] // _EVENTS_PER_BLOCK
        for users in np.split(np.arange(len(histories)), np.flatnonzero(np.diff(blocks)) + 1):
            if len(users):
                scores = scipy.sparse.csr_array(self.scores(histories.take(users)))
                scores.sum_duplicates()
                yield users, scores
