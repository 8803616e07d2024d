"""The base of retrieval heads: a vector per item, a query after each event, and their dot product as the score."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jagline.configs.model import ModelConfig
from jagline.trainer.models.inputs import Events, Inputs
from jagline.trainer.models.layers import flatten

# The share of a step's items that train without their ID, as an item with no event must stand on its attributes.
_ID_DROPOUT = 0.15


@dataclass(frozen=True)
class RetrievalShapes:
    dim: int
    max_length: int
    item_width: int  # of an item's attributes, flattened; 0 if it has only its ID
    user_width: int  # of a user's features
    event_types: int = 0  # the first columns of `Events.numbers`, which mark each event's type
    timed: bool = False  # whether their last column has the seconds before the history's end, or NaN if unknown


class Retriever(nn.Module):
    """Subclasses write `read`. An item has one vector, as an event and as a candidate."""

    def __init__(self, shapes: RetrievalShapes, config: ModelConfig) -> None:
        super().__init__()
        self.temperature = config.temperature
        self.attributes = nn.Linear(shapes.item_width, shapes.dim, bias=False) if shapes.item_width else None
        self.user = nn.Linear(shapes.user_width, shapes.dim, bias=False) if shapes.user_width else None
        if self.attributes is not None:  # no larger than a fresh ID's row, which they would otherwise drown
            nn.init.normal_(self.attributes.weight, std=0.02 / shapes.item_width**0.5)

    @abstractmethod
    def read(self, history: Events, users: Tensor | None) -> Tensor:
        """[events, dim]: the query after each event, from that event and earlier ones alone.

        `history.embeddings` is [events, 1, dim], oldest first, and `positions` count from the oldest.
        """

    def items(self, inputs: Inputs) -> Tensor:
        """[items, dim]. The first field is the item's ID."""
        ids = inputs.fields[:, 0]
        if self.attributes is None:
            return ids
        if self.training:
            ids = ids * (torch.rand_like(ids[:, :1]) >= _ID_DROPOUT)
        return ids + self.attributes(flatten(inputs.fields[:, 1:], inputs.dense))

    def queries(self, history: Events, users: Inputs) -> Tensor:
        described = None if self.user is None else self.user(flatten(users.fields, users.dense))
        queries = self.read(history, described)
        return F.normalize(queries, dim=1) / self.temperature if self.temperature else queries

    def candidates(self, items: Tensor) -> Tensor:
        return F.normalize(items, dim=1) if self.temperature else items


class EventInput(nn.Module):
    """An event's token: its item, its type, its place in the history, and the user."""

    def __init__(self, shapes: RetrievalShapes, config: ModelConfig) -> None:
        super().__init__()
        self.position = nn.Embedding(shapes.max_length, shapes.dim)
        nn.init.zeros_(self.position.weight)
        self.norm = nn.LayerNorm(shapes.dim)
        self.dropout = nn.Dropout(config.dropout)
        self.types = nn.Linear(shapes.event_types, shapes.dim, bias=False) if shapes.event_types else None

    def forward(self, history: Events, users: Tensor | None) -> Tensor:
        tokens = self.norm(history.embeddings[:, 0]) + self.position(history.positions)
        if self.types is not None:
            tokens = tokens + self.types(history.numbers[:, : self.types.in_features])
        return self.dropout(tokens if users is None else tokens + users[history.rows])
