"""HSTU (Zhai et al. 2024): pointwise attention without a softmax, gated by the event itself."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from jagline.configs.model import ModelConfig
from jagline.trainer.models.attention import head_count
from jagline.trainer.models.groups import Groups
from jagline.trainer.models.inputs import Events
from jagline.trainer.models.retriever import EventInput, RetrievalShapes, Retriever


class HSTULayer(nn.Module):
    def __init__(self, shapes: RetrievalShapes, config: ModelConfig) -> None:
        super().__init__()
        dim = shapes.dim
        self.heads, self.max_length = head_count(config.replace(width=dim)), shapes.max_length
        self.project = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.SiLU())
        self.distance_bias = nn.Parameter(torch.zeros(shapes.max_length))
        self.norm, self.dropout, self.merge = nn.LayerNorm(dim), nn.Dropout(config.dropout), nn.Linear(dim, dim)

    def forward(self, tokens: Tensor, groups: Groups) -> Tensor:
        gates, projected = self.project(tokens).tensor_split([tokens.shape[1]], 1)
        attended = groups.attend_within(projected, self.heads, self._attend)
        return tokens + self.merge(self.dropout(self.norm(attended) * gates))

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        places = torch.arange(queries.shape[2], device=queries.device)
        distances = places[:, None] - places
        weights = silu(queries @ keys.transpose(2, 3) + self.distance_bias[distances.clamp(min=0)])
        return (weights * ((distances >= 0) / self.max_length)).to(values.dtype) @ values


class HSTU(Retriever):
    def __init__(self, shapes: RetrievalShapes, config: ModelConfig) -> None:
        super().__init__(shapes, config)
        self.input = EventInput(shapes, config)
        self.blocks = nn.ModuleList(HSTULayer(shapes, config) for _ in range(config.blocks))
        self.norm = nn.LayerNorm(shapes.dim)

    def read(self, history: Events, users: Tensor | None) -> Tensor:
        tokens, groups = self.input(history, users), Groups(history, self_attention=True, causal=True)
        for block in self.blocks:
            tokens = block(tokens, groups)
        return self.norm(tokens)
