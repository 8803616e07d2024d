"""A Transformer over each history, after BST (Chen et al. 2019). A query made of the other features reads it out."""

import torch
from torch import Tensor, nn

from jagline.configs.model import ModelConfig
from jagline.trainer.models.attention import CrossAttention, EventTokens, TransformerLayer
from jagline.trainer.models.groups import Groups
from jagline.trainer.models.inputs import Events, Inputs, SequenceShape, Shapes
from jagline.trainer.models.layers import context, context_width, tower


class HistoryReader(nn.Module):
    """Encodes one sequence, and reads it out as `[batch, width]` with a query made from the row's context."""

    def __init__(self, sequence: SequenceShape, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        self.tokens = EventTokens(sequence, shapes.dim, config.width)
        self.layers = nn.ModuleList(TransformerLayer(config) for _ in range(config.blocks))
        self.query = nn.Linear(context_width(shapes), config.width)
        self.read = CrossAttention(config)

    def forward(self, events: Events, row_context: Tensor) -> Tensor:
        tokens = self.tokens(events)
        groups = Groups(events, self_attention=True)
        for layer in self.layers:
            tokens = layer(tokens, groups)
        return self.read(self.query(row_context)[:, None], tokens, groups).squeeze(1)


class Transformer(nn.Module):
    def __init__(self, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        self.readers = nn.ModuleList(HistoryReader(sequence, shapes, config) for sequence in shapes.sequences)
        self.deep = tower(context_width(shapes) + len(self.readers) * config.width, config, outputs=shapes.outputs)

    def forward(self, inputs: Inputs) -> Tensor:
        row_context = context(inputs)
        histories = [reader(events, row_context) for reader, events in zip(self.readers, inputs.sequences, strict=True)]
        return self.deep(torch.cat([row_context, *histories], 1))
