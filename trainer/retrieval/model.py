"""A loaded bundle that recommends items. This module imports neither torchrec nor FBGEMM."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from jagline.batches.encode.arrays import is_binary
from jagline.batches.encode.block import Block
from jagline.batches.encode.counts import IdCounts
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.events.collate import collate_events
from jagline.batches.events.encoder import EventEncoder
from jagline.batches.events.examples import HISTORY
from jagline.batches.events.request import history_columns
from jagline.batches.features.columns import InputColumn
from jagline.configs.common.errors import UserError
from jagline.trainer.bundles.bundle import INDEX, Bundle
from jagline.trainer.bundles.model import LoadedModel, Loading
from jagline.trainer.bundles.weights import Weights
from jagline.trainer.network.retrieval import RetrievalModel
from jagline.trainer.retrieval.attributes import from_hex
from jagline.trainer.retrieval.candidates.base import CandidateSource
from jagline.trainer.retrieval.candidates.neural import NeuralSource
from jagline.trainer.retrieval.content.added_events import added_events
from jagline.trainer.retrieval.content.new_items import NewItems, Placement
from jagline.trainer.retrieval.inventory import Inventory, UnknownItemError, Update
from jagline.trainer.retrieval.item_index import ItemIndex
from jagline.trainer.retrieval.lists import NO_ITEM, Candidates, Queries
from jagline.trainer.retrieval.pipeline import RecommendationPipeline, Rules
from jagline.trainer.retrieval.ranked import RankedSources
from jagline.trainer.retrieval.reasons import Reasons, reasons_for
from jagline.trainer.retrieval.rules import ItemRules
from jagline.trainer.retrieval.stored import counted_class, stored_blend, stored_sources

log = logging.getLogger("jagline")

# How many items, and how many users, the head embeds at once.
_CATALOGUE_ROWS = 1 << 15
_USER_ROWS = 1024


class ItemModel(LoadedModel):
    """Answers requests in the log's own IDs, by way of the rows that `pipeline` works with.

    `index` holds the item vectors of a trained head, and is None for a counted source.
    """

    encoder_class = EventEncoder
    encoder: EventEncoder
    weights: Weights[RetrievalModel] | None

    def __init__(self, bundle: Bundle, loading: Loading) -> None:
        super().__init__(bundle, loading)
        events = self.encoder.config.events
        self.catalogue = self.encoder.catalogue
        self.index: ItemIndex | None = None
        self._item_column = next(column for column in self.columns if column.name == events.item)
        source = self._source(bundle, loading)
        self.inventory = Inventory(self.catalogue, self.contract, self.item_ids)
        if isinstance(source, RankedSources):
            self._new_items = source.new_items
        else:
            # A single source scores its whole catalogue, as in validation. Only items that are added later are new.
            self._new_items = NewItems(self.encoder, len(self.catalogue), source, Placement(), loading.device)
        self._new_items.follow(self.inventory)
        self.pipeline = RecommendationPipeline(source, self.catalogue, bool(events.exclude_seen), None, self._new_items)
        self.catalogue.rows_of(np.zeros(1, np.uint64))  # builds the lookup before the first request

    @property
    def user_columns(self) -> list[InputColumn]:
        return [column for column in self.columns if column.name in self.encoder.user_columns]

    def recommend(
        self,
        history: Sequence[Any],
        top_k: int = 10,
        *,
        times: Sequence[Any] | None = None,
        types: Sequence[Any] | None = None,
        weights: Sequence[Any] | None = None,
        user: Mapping[str, Any] | None = None,
        keep_seen: bool | None = None,
        allowed: Sequence[Any] | None = None,
        where: Mapping[str, Any] | None = None,
        exclude: Sequence[Any] | None = None,
        max_per: Mapping[str, int] | None = None,
        reasons: bool = False,
        counts: dict[str, IdCounts] | None = None,
    ) -> tuple[list[Any], ...]:
        """Returns the best items for one user.

        Args:
            history: The user's items, oldest first. Items of the same time go in the order of their IDs.
            top_k: How many items to return.
            times: Each event's time, by which the history is then put in order.
            types: Each event's type, if the model was trained with `--type`. Without them, all are of the target type.
            weights: Each event's weight, if the model was trained with `--weight`.
            user: The user's features by column, if the model has any.
            keep_seen: Whether items of the history may be recommended. None follows `events.exclude_seen`.
            allowed: The only items to recommend.
            where: Maps a column of the items to the value that it must have, to a list of such values, or to a
                mapping with `min`, `max` or `not`.
            exclude: Items not to recommend.
            max_per: Maps a column of the items to how many items of the list may share a value in it.
            reasons: Whether to return a third list too. For each item, it has a dict with the `source` and the user's
                past `item` that did most for it.
            counts: A dict that receives, under the item column's name, how many items the history had and how many
                of them the model does not know. The server's monitoring uses it.

        Returns:
            The items, best first, and their scores, as two lists. They are shorter than `top_k` only if the rules
            leave too few items.

        Raises:
            UserError: For a `top_k` below 1, a value that cannot be an item, an unknown user feature or a wrong rule.
        """
        if top_k < 1 or isinstance(history, str | bytes):
            raise UserError("recommend takes a list of items, and a top_k of 1 or more.")
        features = user or {}
        if unknown := set(features) - set(self.encoder.user_columns):
            raise UserError(f"The model has no user feature {min(map(str, unknown))!r:.60}.")
        columns = {column.name: self.reader.array([features.get(column.name)], column) for column in self.user_columns}
        columns |= history_columns(self.encoder, self.item_ids(history), times, types, weights)
        with self._lock:
            queries = self.queries(columns)
            if counts is not None:
                events = len(columns[HISTORY].values)
                counts[self._item_column.name] = IdCounts(events, unseen=events - len(queries.histories.items))
            allowed_rows = None if allowed is None else self.inventory.known_rows(allowed)
            rules = ItemRules.of(self.inventory, allowed_rows, where, exclude, max_per)
            lists = self.lists(queries, top_k, rules, keep_seen)
            items, scores = self._first_list(lists)
            return (items, scores, self._first_reasons(queries, lists)) if reasons else (items, scores)

    def queries(self, columns: Mapping[str, pa.Array]) -> Queries:
        """Encodes users from the columns that `history_columns` or `Examples.queries` make."""
        encoded = self.encoder.encode(columns)
        if len(self.inventory) == len(self.catalogue):
            return Queries(encoded)
        return Queries(encoded, added_events(self.encoder, self.inventory, columns))

    def reasons(self, queries: Queries, lists: Candidates) -> Reasons:
        return reasons_for(self.pipeline, self.config.model.name, queries, lists.items)

    def lists(self, queries: Queries, k: int, rules: ItemRules, keep_seen: bool | None = None) -> Candidates:
        """Returns each user's best `k` items under the rules, as rows of the inventory."""

        def find(users: np.ndarray, k: int, allowed: np.ndarray | None) -> Candidates:
            batch = queries if len(users) == len(queries) else queries.take(users)
            return self.pipeline.recommend(batch, k, Rules(keep_seen, allowed, rules.is_listed))

        return rules.lists(find, len(queries), k)

    def similar(
        self,
        item: Any,
        top_k: int = 10,
        *,
        allowed: Sequence[Any] | None = None,
        where: Mapping[str, Any] | None = None,
        exclude: Sequence[Any] | None = None,
        max_per: Mapping[str, int] | None = None,
    ) -> tuple[list[Any], list[float]]:
        """Returns the other items that are most like `item`.

        Args:
            item: An item of the catalogue, or one that `update_items` has added.
            top_k: How many items to return.
            allowed: The only items to return.
            where: Conditions on the items' columns, as in `recommend`.
            exclude: Items not to return.
            max_per: Limits on how many items may share a value, as in `recommend`.

        Returns:
            The items, most similar first, and their scores, as two lists.

        Raises:
            UserError: For an unknown item, a `top_k` below 1, or a wrong rule.
        """
        if top_k < 1:
            raise UserError("similar takes a top_k of 1 or more.")
        with self._lock:
            if not len(rows := self.inventory.known_rows([item])):
                raise UnknownItemError(f"There is no item {item!r:.60}.")
            allowed_rows = None if allowed is None else self.inventory.known_rows(allowed)
            rules = ItemRules.of(self.inventory, allowed_rows, where, exclude, max_per)
            return self._first_list(self.similar_lists(rows, top_k, rules))

    def similar_lists(self, items: np.ndarray, k: int, rules: ItemRules) -> Candidates:
        """Returns the `k` other items that are most like each of these rows of the inventory."""

        def find(indices: np.ndarray, k: int, allowed: np.ndarray | None) -> Candidates:
            return self.pipeline.similar(items[indices], k, Rules(None, allowed, rules.is_listed))

        return rules.lists(find, len(items), k)

    def update_items(self, rows: Sequence[Mapping[str, Any]], strict: bool = True) -> None:
        """Adds items, or changes their columns, in memory. A refused call changes nothing.

        Args:
            rows: One dict for each item, with the item column and the other columns that are to change.
            strict: If false, a value that its column cannot hold reads as missing, and any new column is accepted.

        Raises:
            UserError: For such a value, a row without an item, or a new column whose name looks like a typo.
        """
        with self._lock:
            update = self.inventory.read(rows, strict)
            updated = self.inventory.apply(update)
            for change in update.changes:
                self._new_items.changed(change.column, updated[change.item_indices])

    def check_items(self, rows: Sequence[Mapping[str, Any]]) -> Update:
        """Checks the rows as `update_items` would, and returns the update without applying it."""
        with self._lock:
            return self.inventory.read(rows)

    def _first_list(self, lists: Candidates) -> tuple[list[Any], list[float]]:
        """Returns the first user's items, named as in the log, and their scores."""
        length = lists.lengths[0]
        return self.inventory.ids(lists.items[0, :length]), lists.scores[0, :length].tolist()

    def _first_reasons(self, queries: Queries, lists: Candidates) -> list[dict[str, Any]]:
        """Returns the reasons for the first user's list, with the past items named as in the log."""
        reasons = self.reasons(queries, lists)
        sources = reasons.sources[0, : lists.lengths[0]]
        past_rows = reasons.items[0, : lists.lengths[0]]
        past_items = self.inventory.ids(np.maximum(past_rows, 0))
        return [
            {"source": source, "item": None if row == NO_ITEM else item}
            for source, row, item in zip(sources, past_rows.tolist(), past_items, strict=True)
        ]

    def item_ids(self, items: Sequence[Any]) -> pa.Array:
        """Returns a caller's items as an array, read by the input contract."""
        values = list(items)
        if is_binary(self.catalogue.items.type):
            values = list(map(from_hex, values))
        return self.reader.array(values, self._item_column)

    def item_keys(self, items: Sequence[Any]) -> np.ndarray:
        """Returns the canonical keys of a caller's items, without the missing values."""
        keys, present = canonical_keys(self.item_ids(items))
        return keys if present is None else keys[present]

    def _source(self, bundle: Bundle, loading: Loading) -> CandidateSource:
        """Loads the bundle's sources, and returns the one that makes the lists."""
        config = self.encoder.config
        sources: dict[str, CandidateSource] = dict(stored_sources(self.catalogue, config, self.encoder.statistics))
        if not counted_class(config):
            sources[config.model.name] = self._neural_source(bundle, loading)
        if blend := stored_blend(self.encoder.statistics):
            return RankedSources(sources, blend, self.encoder, loading.device)
        if config.events.sources:
            log.warning("This pipeline is unfinished, so its head recommends alone. Run its train command again.")
        return sources[config.model.name]

    def _neural_source(self, bundle: Bundle, loading: Loading) -> CandidateSource:
        weights = Weights(bundle, self.encoder.layout, partial(RetrievalModel, self.encoder), loading.device)
        stored = bundle.arrays(INDEX) if INDEX in bundle.manifest["files"] else None
        try:
            self.index = ItemIndex(_item_vectors(self.encoder, weights), stored, loading.exact)
        except ValueError as error:
            raise bundle.damaged(str(error)) from None
        self.weights = weights
        return NeuralSource(self.index, partial(_user_vectors, self.encoder, weights))

    def _after_delta(self) -> None:
        if self.index and self.weights:
            self.index.update(_item_vectors(self.encoder, self.weights))


@torch.no_grad()
def _user_vectors(encoder: EventEncoder, weights: Weights[RetrievalModel], users: Block) -> Tensor:
    parts = [torch.zeros(0, encoder.layout.dim, device=weights.device)]
    for start in range(0, len(users), _USER_ROWS):
        block, rows = collate_events(encoder, users.take(np.arange(start, min(start + _USER_ROWS, len(users)))))
        parts.append(weights.dense.user_vectors(*weights.embed(block), rows))
    return torch.cat(parts)


@torch.no_grad()
def _item_vectors(encoder: EventEncoder, weights: Weights[RetrievalModel]) -> Tensor:
    count = len(encoder.catalogue)
    vectors = torch.empty(count, encoder.layout.dim, device=weights.device)
    for start in range(0, count, _CATALOGUE_ROWS):
        rows = np.arange(start, min(start + _CATALOGUE_ROWS, count))
        inputs, _ = weights.embed(encoder.items.take(rows))
        vectors[start : start + len(rows)] = weights.dense.head.candidates(weights.dense.item_vectors(inputs))
    return vectors
