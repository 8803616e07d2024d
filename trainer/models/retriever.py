"""The base of retrieval heads: a vector per item, a query after each event, and their dot product as the score."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jagline.configs.model import ModelConfig
from jagline.trainer.models.inputs import Events, Inputs
from jagline.trainer.models.layers import flatten

# The share of a step's items that are trained without their ID, because a new item has only its attributes.
_ID_DROPOUT = 0.15


@dataclass(frozen=True)
class RetrievalShapes:
    """The sizes of a retrieval head's inputs, which it gets in its constructor.

    Attributes:
        dim: The width of an item's vector, and of a query.
        max_length: The most events that a history can have.
        item_width: The width of an item's flattened attributes. It is 0 if items have only their ID.
        user_width: The width of a user's flattened features, or 0.
        event_types: How many of the first columns of `Events.numbers` mark each event's type.
        timed: Whether the last column of `Events.numbers` has each event's seconds before the history's end. An
            unknown time is NaN there.

    Example:
        ```python
        from torch import nn

        from jagline.trainer.models import RetrievalShapes

        shapes = RetrievalShapes(dim=64, max_length=50, item_width=0, user_width=0)
        positions = nn.Embedding(shapes.max_length, shapes.dim)
        ```
    """

    dim: int
    max_length: int
    item_width: int
    user_width: int
    event_types: int = 0
    timed: bool = False


class Retriever(nn.Module):
    """The base class of heads that are trained on a log. A subclass writes `read`.

    An item has one vector, which serves both as an event of a history and as a candidate. Its score is the dot product
    of that vector with the query that `read` computes.

    Args:
        shapes: The sizes of the inputs.
        config: The `model` section of the config.

    Example:
        ```python
        from torch import nn

        from jagline.trainer.models import Retriever


        class LastItem(Retriever):  # choose it with model.name=my_head:LastItem
            def __init__(self, shapes, config):
                super().__init__(shapes, config)
                self.project = nn.Linear(shapes.dim, shapes.dim)

            def read(self, history, users):
                return self.project(history.embeddings[:, 0])
        ```
    """

    def __init__(self, shapes: RetrievalShapes, config: ModelConfig) -> None:
        super().__init__()
        self.temperature = config.temperature
        self.attributes = nn.Linear(shapes.item_width, shapes.dim, bias=False) if shapes.item_width else None
        self.user = nn.Linear(shapes.user_width, shapes.dim, bias=False) if shapes.user_width else None
        if self.attributes is not None:
            # Attributes start no larger than a fresh ID's embedding, which they would otherwise drown.
            nn.init.normal_(self.attributes.weight, std=0.02 / shapes.item_width**0.5)

    @abstractmethod
    def read(self, history: Events, users: Tensor | None) -> Tensor:
        """Computes the query after each event, from that event and earlier ones alone.

        Args:
            history: The users' events, oldest first. `embeddings` is `[events, 1, dim]`, and has the items' vectors.
            users: `[batch, dim]`, a projection of each user's features. It is None if users have none.

        Returns:
            The queries, as `[events, dim]`.
        """

    def items(self, inputs: Inputs) -> Tensor:
        """Returns the items' vectors as `[items, dim]`. The first field of `inputs` is the item's ID."""
        ids = inputs.fields[:, 0]
        if self.attributes is None:
            return ids
        if self.training:
            ids = ids * (torch.rand_like(ids[:, :1]) >= _ID_DROPOUT)
        return ids + self.attributes(flatten(inputs.fields[:, 1:], inputs.dense))

    def queries(self, history: Events, users: Inputs) -> Tensor:
        """Returns the queries of `read`. With a temperature, they are normalised and divided by it."""
        user_vectors = None if self.user is None else self.user(flatten(users.fields, users.dense))
        queries = self.read(history, user_vectors)
        return F.normalize(queries, dim=1) / self.temperature if self.temperature else queries

    def candidates(self, items: Tensor) -> Tensor:
        """Returns item vectors as the queries score them, which with a temperature is normalised."""
        return F.normalize(items, dim=1) if self.temperature else items


class EventInput(nn.Module):
    """Makes each event's token from its item, its type, its position in the history, and the user."""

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
