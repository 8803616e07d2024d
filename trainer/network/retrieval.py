"""Turns the looked-up rows of users and items into vectors. It does not import torchrec, since bundles run it too."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from jagline.batches.events.collate import EventRows
from jagline.batches.events.encoder import EventEncoder
from jagline.configs.layout import Collection
from jagline.embeddings.expanding import expand
from jagline.trainer.models.inputs import Events, Inputs
from jagline.trainer.models.retriever import RetrievalShapes, Retriever
from jagline.trainer.network.embedder import DenseModel


class RetrievalModel(DenseModel):
    """The dense model of a retrieval run. Its inputs have the users' rows first, and then the items'."""

    head: Retriever

    def __init__(self, encoder: EventEncoder, collections: Sequence[Collection]) -> None:
        layout = encoder.layout
        config = encoder.config
        is_user_field = np.array([field.column in encoder.user_columns for field in layout.fields])
        is_user_column = [column in encoder.user_columns for column in layout.dense]
        is_user_dense = np.repeat(is_user_column, list(layout.dense.values()))
        item_id_field = [field.name for field in layout.fields].index(str(config.events.item))
        item_fields = [item_id_field, *(index for index in np.flatnonzero(~is_user_field) if index != item_id_field)]
        buffers = {
            "item_fields": np.array(item_fields),
            "item_dense": np.flatnonzero(is_user_dense == 0),
            "user_fields": np.flatnonzero(is_user_field),
            "user_dense": np.flatnonzero(is_user_dense),
        }
        item_width = (len(item_fields) - 1) * layout.dim + len(buffers["item_dense"])
        user_width = len(buffers["user_fields"]) * layout.dim + len(buffers["user_dense"])
        types = encoder.type_count if encoder.type_count > 1 else 0
        shapes = RetrievalShapes(
            layout.dim, config.events.max_length, item_width, user_width, types, encoder.traits.reads_times
        )
        super().__init__(layout, collections, config, shapes)
        for name, indices in buffers.items():
            self.register_buffer(name, torch.tensor(np.array(indices, np.int64)), persistent=False)

    def item_vectors(self, inputs: Inputs, users: int = 0) -> Tensor:
        """Returns the vectors of the items, whose rows follow those of `users` users."""
        return self.head.items(self._side(inputs, "item", slice(users, None)))

    def queries(self, inputs: Inputs, items: Tensor, arrays: Mapping[str, Tensor], rows: EventRows) -> Tensor:
        """Returns the query after each event of the histories, as [events, dim]."""
        history = arrays["history"]
        lengths = arrays["history_lengths"]
        owners = torch.repeat_interleave(lengths, output_size=len(history))
        positions = torch.arange(len(history), device=items.device) - (lengths.cumsum(0) - lengths)[owners]
        embedded = expand(items, history[:, None])
        numbers = arrays["history_types"] if "history_types" in arrays else items.new_zeros(len(history), 0)
        if "history_seconds" in arrays:
            numbers = torch.cat([numbers, arrays["history_seconds"][:, None]], 1)
        events = Events(embedded, numbers, torch.zeros_like(history), lengths, owners, positions, rows.lengths)
        return self.head.queries(events, self._side(inputs, "user", slice(rows.users)))

    def user_vectors(self, inputs: Inputs, arrays: Mapping[str, Tensor], rows: EventRows) -> Tensor:
        """Returns the query after each user's last event, or zeros for a user with none."""
        queries = self.queries(inputs, self.item_vectors(inputs, rows.users), arrays, rows)
        lengths = arrays["history_lengths"]
        padded = torch.cat([queries.new_zeros(1, queries.shape[1]), queries])
        return padded[lengths.cumsum(0) * (lengths > 0)]  # A user with no event reads row 0.

    def sampled_scores(self, inputs: Inputs, arrays: Mapping[str, Tensor], rows: EventRows) -> Tensor:
        """Returns each event's scores, as [events, 1 + negatives] with the target first."""
        items = self.item_vectors(inputs, rows.users)
        queries = self.queries(inputs, items, arrays, rows)
        candidates = self.head.candidates(items)
        with torch.autocast(items.device.type, enabled=False):  # These products are the model's last layer.
            queries = queries.float()
            candidates = candidates.float()
            targets = (queries * expand(candidates, arrays["targets"])).sum(1, keepdim=True)
            negatives = torch.addmm(arrays["negative_bias"], queries, candidates[arrays["negatives"]].T)
        with torch.no_grad():  # A masked score gets no gradient from the softmax anyway.
            # Assigning a Python number would copy it to the device, and the host would wait for that.
            negatives.index_put_((arrays["hit_events"], arrays["hit_negatives"]), negatives.new_full((), -torch.inf))
        return torch.cat([targets, negatives], 1)

    def _side(self, inputs: Inputs, side: str, rows: slice) -> Inputs:
        """Returns these rows with only the fields and dense values of `side`, which is `user` or `item`."""
        fields = self.get_buffer(f"{side}_fields")
        dense = self.get_buffer(f"{side}_dense")
        embeddings = inputs.fields[rows]
        if not embeddings.shape[1] == len(fields) == 1:  # A single field needs no copy.
            embeddings = embeddings[:, fields]
        return Inputs(embeddings, inputs.dense[rows][:, dense], [])
