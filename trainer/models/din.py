"""DIN (Zhou et al. 2018): a history is summed with weights that depend on the candidate."""

import torch
from torch import Tensor, nn

from jagline.configs.model import ModelConfig
from jagline.trainer.models.attention import EventTokens
from jagline.trainer.models.inputs import Events, Inputs, SequenceShape, Shapes
from jagline.trainer.models.layers import context, context_width, flatten, segment_sum, tower


class Interest(nn.Module):
    """One sequence's weighted sum. The activation unit reads an event, its age, the query, and their product.

    A column's query is the field that shares its table. The other columns learn theirs from the row's context.
    """

    candidates: Tensor
    column_order: Tensor

    def __init__(self, sequence: SequenceShape, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        matched = [field for field in sequence.candidates if field is not None]
        learned = torch.tensor([field is None for field in sequence.candidates], dtype=torch.long)
        self.register_buffer("candidates", torch.tensor(matched, dtype=torch.long), persistent=False)
        self.register_buffer("column_order", learned.argsort(stable=True).argsort(), persistent=False)
        embedded = len(sequence.columns) * shapes.dim
        unmatched = int(learned.sum()) * shapes.dim
        self.learned = nn.Linear(context_width(shapes), unmatched) if unmatched else None
        self.event = EventTokens(sequence, shapes.dim, config.width)
        self.query = nn.Linear(embedded or context_width(shapes), config.width)
        self.product = nn.Linear(embedded, config.width, bias=False) if embedded else None
        self.weight = nn.Sequential(nn.PReLU(), nn.Linear(config.width, 1))
        self.outputs = embedded + sequence.numbers or 1

    def _query(self, fields: Tensor, known: Tensor) -> Tensor:
        parts = [fields.index_select(1, self.candidates)] if len(self.candidates) else []
        if self.learned is not None:
            parts.append(self.learned(known).unflatten(1, (-1, fields.shape[2])))
        return torch.cat(parts, 1).index_select(1, self.column_order).flatten(1) if parts else known

    def forward(self, events: Events, fields: Tensor, known: Tensor) -> Tensor:
        query = self._query(fields, known)
        rows = events.rows.long()
        hidden = self.event(events) + self.query(query).index_select(0, rows)
        if self.product is not None:
            hidden = hidden + self.product(events.embeddings.flatten(1) * query.index_select(0, rows))
        # No softmax, as in the paper, so that the sum keeps the strength of an interest. The root tames long histories.
        weights = 1 + self.weight(hidden).float()
        values = flatten(events.embeddings, events.numbers)
        sums = segment_sum(weights * values if values.shape[1] else weights, rows, known.shape[0])
        return sums * events.lengths[:, None].float().clamp(min=1).rsqrt()


class DIN(nn.Module):
    def __init__(self, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        interests = [Interest(sequence, shapes, config) for sequence in shapes.sequences]
        self.interests = nn.ModuleList(interests)
        width = context_width(shapes) + sum(interest.outputs for interest in interests)
        self.deep = tower(width, config, outputs=shapes.outputs)

    def forward(self, inputs: Inputs) -> Tensor:
        known = context(inputs)
        pairs = zip(self.interests, inputs.sequences, strict=True)
        return self.deep(torch.cat([known, *(interest(events, inputs.fields, known) for interest, events in pairs)], 1))
