"""Recommends items with a retrieval bundle. Imports neither torchrec nor FBGEMM."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.encode.block import Block, Ragged
from jagline.batches.encode.counts import IdCounts
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.events.collate import collate_events
from jagline.batches.events.encoder import EventEncoder
from jagline.batches.events.examples import HISTORY
from jagline.batches.features.columns import InputColumn
from jagline.configs.common.errors import UserError
from jagline.trainer.bundles.bundle import INDEX, Bundle
from jagline.trainer.bundles.follower import Follower
from jagline.trainer.models.inputs import Inputs
from jagline.trainer.network.retrieval import RetrievalModel
from jagline.trainer.retrieval.item_index import ItemIndex
from jagline.trainer.retrieval.top_k import Top, or_popular, top_by_popularity, top_by_product
from jagline.trainer.serving.scoring.predictor import Predictor
from jagline.trainer.tasks.metrics.base import Outcomes
from jagline.trainer.tasks.metrics.lists import list_outcomes

_CATALOGUE_ROWS, _USER_ROWS = 1 << 15, 1024


@dataclass
class Recommendations:
    items: pa.LargeListArray  # per user, best first, as the log writes them
    scores: pa.LargeListArray
    user_vectors: np.ndarray  # zeros for a user none of whose items is known


class Recommender(Predictor):
    """Thread-safe, and every call sees the model and its item index wholly before a delta or wholly after it."""

    encoder: EventEncoder
    dense: RetrievalModel

    def __init__(self, bundle: Bundle, allow_custom_head: bool = False, exact: bool = False) -> None:
        super().__init__(bundle, allow_custom_head)
        if not isinstance(self.encoder, EventEncoder):
            raise UserError(f"{bundle.path} scores rows, and retrieves no items. Train on a log, with --events.")
        self.catalogue = self.encoder.catalogue
        self._item_column = next(own for own in self.columns if own.name == self.encoder.config.events.item)
        stored = bundle.arrays(INDEX) if INDEX in bundle.manifest["files"] else None
        try:
            self.index = ItemIndex(self._item_vectors(), stored, exact)
        except ValueError as error:
            raise bundle.damaged(str(error)) from None
        self.catalogue.rows_of(np.zeros(1, np.uint64))  # builds the lookup before the first request

    @staticmethod
    def load(path: str | os.PathLike[str], allow_custom_head: bool = False) -> "Recommender":
        return Follower(path, lambda bundle: Recommender(bundle, allow_custom_head)).predictor

    @property
    def user_columns(self) -> list[InputColumn]:
        return [column for column in self.columns if column.name in self.encoder.user_columns]

    def recommend(
        self,
        history: Sequence[Any],
        top_k: int = 10,
        *,
        user: Mapping[str, Any] | None = None,
        keep_seen: bool = False,
        allowed: Sequence[Any] | None = None,
        counts: dict[str, IdCounts] | None = None,
    ) -> tuple[list[Any], list[float]]:
        """The best items after `history`, which has the oldest first, and their scores. `user` has any features."""
        if top_k < 1 or isinstance(history, str | bytes):
            raise UserError("recommend takes a list of items, and a top_k of 1 or more.")
        if unknown := set(user or ()) - set(self.encoder.user_columns):
            raise UserError(f"The model has no user feature {min(map(str, unknown))!r:.60}.")
        keys = self.item_keys(history)
        if counts is not None:
            counts[self._item_column.name] = IdCounts(len(keys), unseen=int((self.catalogue.rows_of(keys) < 0).sum()))
        columns = {own.name: self.reader.array([(user or {}).get(own.name)], own) for own in self.user_columns}
        columns[HISTORY] = pa.LargeListArray.from_arrays([0, len(keys)], keys.view(np.int64))
        rows = None if allowed is None else self.catalogue.rows_of(self.item_keys(allowed))
        found = self.recommend_all(columns, top_k, keep_seen, rows)
        return found.items[0].as_py(), found.scores[0].as_py()

    def item_keys(self, items: Sequence[Any]) -> np.ndarray:
        keys, present = canonical_keys(self.reader.array(list(items), self._item_column))
        return keys if present is None else keys[present]

    def recommend_all(
        self, columns: Mapping[str, pa.Array], k: int, keep_seen: bool = False, allowed: np.ndarray | None = None
    ) -> Recommendations:
        """For many users: `columns` has their histories' keys and features. `allowed` holds rows of the catalogue."""
        block = self.encoder.encode(columns)
        with self._lock:
            queries = self.user_vectors(block)
            top = self._top(queries, block.sequences[0], k, keep_seen, allowed)
        return Recommendations(*self._lists(top), queries.numpy())

    def held_out_lists(self, columns: Mapping[str, pa.Array], k: int) -> Outcomes:
        """For the metrics. `columns` also has each user's held-out items."""
        block, keep_seen = self.encoder.encode(columns, labelled=True), not self.encoder.config.events.exclude_seen
        history, targets = block.sequences
        with self._lock:
            items, _ = self._top(self.user_vectors(block), history, k, keep_seen, None)
        return list_outcomes(items, targets, len(self.catalogue))

    def nearest_items(self, rows: np.ndarray, k: int) -> tuple[pa.LargeListArray, pa.LargeListArray]:
        """For these rows of the catalogue, the other items whose vectors have the largest product with theirs."""
        with self._lock:
            itself = Ragged(np.arange(len(rows) + 1), {"ids": rows})
            return self._lists(self.index.top(self.index.vectors[rows], k, itself))

    @torch.inference_mode()
    def user_vectors(self, users: Block) -> Tensor:
        parts = [torch.zeros(0, self.encoder.layout.dim)]
        for start in range(0, len(users), _USER_ROWS):
            block, rows = collate_events(
                self.encoder, users.take(np.arange(start, min(start + _USER_ROWS, len(users))))
            )
            parts.append(self.dense.user_vectors(*self._embedded(block), rows))
        return torch.cat(parts)

    def _after_delta(self) -> None:
        self.index.update(self._item_vectors())

    @torch.inference_mode()
    def _item_vectors(self) -> Tensor:
        count = len(self.catalogue)
        vectors = torch.empty(count, self.encoder.layout.dim)
        for start in range(0, count, _CATALOGUE_ROWS):
            rows = np.arange(start, min(start + _CATALOGUE_ROWS, count))
            inputs, _ = self._embedded(self.encoder.items.take(rows))
            vectors[start : start + len(rows)] = self.dense.head.candidates(self.dense.item_vectors(inputs))
        return vectors

    def _embedded(self, block: Block) -> tuple[Inputs, dict[str, Tensor]]:
        batch: dict[str, Any] = self._collator.collate(block)
        lookups = list(map(torch.from_numpy, self.tables.look_up(batch)[0]))
        tensors = {name: torch.from_numpy(array) for name, array in batch.items() if isinstance(array, np.ndarray)}
        return self.dense.embedder(lookups, tensors), tensors

    def _top(self, queries: Tensor, history: Ragged, k: int, keep_seen: bool, allowed: np.ndarray | None) -> Top:
        seen, known = None if keep_seen else history, history.lengths > 0
        if allowed is None:
            return or_popular(self.index.top(queries, k, seen), known, self.catalogue.events)
        return self._top_among(np.unique(allowed[allowed >= 0]), queries, k, seen, known)

    def _top_among(self, allowed: np.ndarray, queries: Tensor, k: int, seen: Ragged | None, known: np.ndarray) -> Top:
        if not len(allowed):
            return np.zeros((len(queries), 0), np.int64), np.zeros((len(queries), 0), np.float32)
        if seen is not None:
            ids = seen.arrays["ids"]
            seen = Ragged(seen.offsets, {"ids": np.where(np.isin(ids, allowed), np.searchsorted(allowed, ids), -1)})
        items, scores = top_by_product(queries, self.index.vectors[allowed], k, seen)
        popular, shares = top_by_popularity(self.catalogue.events[allowed], 1, k)
        items[~known], scores[~known] = (
            popular,
            shares * self.catalogue.events[allowed].sum() / self.encoder.total_events,
        )
        return np.where(items < 0, -1, allowed[items]), scores

    def _lists(self, top: Top) -> tuple[pa.LargeListArray, pa.LargeListArray]:
        items, scores = top
        offsets = offsets_of((items >= 0).sum(1))
        ids = self.catalogue.items.take(items[items >= 0])
        return pa.LargeListArray.from_arrays(offsets, ids), pa.LargeListArray.from_arrays(offsets, scores[items >= 0])


def load_model(bundle: Bundle, allow_custom_head: bool = False) -> Predictor:
    retrieves = bool(bundle.manifest.get("config", {}).get("events"))
    return (Recommender if retrieves else Predictor)(bundle, allow_custom_head)


def follow(path: str | os.PathLike[str], allow_custom_head: bool = False) -> Follower[Predictor]:
    """A bundle of either kind, for the server."""
    return Follower(path, lambda bundle: load_model(bundle, allow_custom_head))
