"""DIN (Zhou et al. 2018): a history is summed with weights that depend on the candidate."""

import torch
from torch import Tensor, nn

from jagline.configs.model import ModelConfig
from jagline.trainer.models.attention import EventTokens
from jagline.trainer.models.inputs import Events, Inputs, SequenceShape, Shapes
from jagline.trainer.models.layers import context, context_width, flatten, segment_sum, tower


class Interest(nn.Module):
    """Sums one sequence's events, weighted by an activation unit that reads the event, the query and their product.

    A column's query is the candidate's field that shares its table. The other columns learn theirs from the context.
    """

    candidates: Tensor
    column_order: Tensor

    def __init__(self, sequence: SequenceShape, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        matched_fields = [field for field in sequence.candidates if field is not None]
        is_learned = torch.tensor([field is None for field in sequence.candidates], dtype=torch.long)
        self.register_buffer("candidates", torch.tensor(matched_fields, dtype=torch.long), persistent=False)
        # `_query` lists the matched queries before the learned ones, and this puts them back in the columns' order.
        self.register_buffer("column_order", is_learned.argsort(stable=True).argsort(), persistent=False)
        embedded_width = len(sequence.columns) * shapes.dim
        learned_width = int(is_learned.sum()) * shapes.dim
        self.learned = nn.Linear(context_width(shapes), learned_width) if learned_width else None
        self.event = EventTokens(sequence, shapes.dim, config.width)
        self.query = nn.Linear(embedded_width or context_width(shapes), config.width)
        self.product = nn.Linear(embedded_width, config.width, bias=False) if embedded_width else None
        self.weight = nn.Sequential(nn.PReLU(), nn.Linear(config.width, 1))
        self.outputs = max(embedded_width + sequence.numbers, 1)  # with no columns, the weights themselves are summed

    def _query(self, fields: Tensor, row_context: Tensor) -> Tensor:
        """Returns each embedded column's query side by side or, if the sequence has no such column, the context."""
        parts = [fields.index_select(1, self.candidates)] if len(self.candidates) else []
        if self.learned is not None:
            parts.append(self.learned(row_context).unflatten(1, (-1, fields.shape[2])))
        if not parts:
            return row_context
        return torch.cat(parts, 1).index_select(1, self.column_order).flatten(1)

    def forward(self, events: Events, fields: Tensor, row_context: Tensor) -> Tensor:
        query = self._query(fields, row_context)
        rows = events.rows.long()
        hidden = self.event(events) + self.query(query).index_select(0, rows)
        if self.product is not None:
            hidden = hidden + self.product(events.embeddings.flatten(1) * query.index_select(0, rows))
        # No softmax, as in the paper, so that the sum keeps the strength of an interest.
        weights = 1 + self.weight(hidden).float()
        values = flatten(events.embeddings, events.numbers)
        sums = segment_sum(weights * values if values.shape[1] else weights, rows, row_context.shape[0])
        # Dividing by the root of the length keeps the sums of long histories in range.
        return sums * events.lengths[:, None].float().clamp(min=1).rsqrt()


class DIN(nn.Module):
    def __init__(self, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        interests = [Interest(sequence, shapes, config) for sequence in shapes.sequences]
        self.interests = nn.ModuleList(interests)
        width = context_width(shapes) + sum(interest.outputs for interest in interests)
        self.deep = tower(width, config, outputs=shapes.outputs)

    def forward(self, inputs: Inputs) -> Tensor:
        row_context = context(inputs)
        parts = [row_context]
        for interest, events in zip(self.interests, inputs.sequences, strict=True):
            parts.append(interest(events, inputs.fields, row_context))
        return self.deep(torch.cat(parts, 1))
