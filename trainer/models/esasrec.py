"""eSASRec (Tikhonovich et al. 2025): SASRec's objective with LiGR's layers, whose residual branches are gated."""

from torch import Tensor, nn
from torch.nn.functional import silu

from jagline.configs.model import ModelConfig
from jagline.trainer.models.attention import head_count
from jagline.trainer.models.groups import Groups
from jagline.trainer.models.inputs import Events
from jagline.trainer.models.retriever import EventInput, RetrievalShapes, Retriever


class LiGRLayer(nn.Module):
    def __init__(self, dim: int, config: ModelConfig) -> None:
        super().__init__()
        inner = dim * config.expansion
        self.heads = head_count(config.replace(width=dim))
        self.project = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim))
        self.merge = nn.Linear(dim, dim)
        self.attention_gate = nn.Linear(dim, dim)
        self.up = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * inner))
        self.down = nn.Linear(inner, dim)
        self.feed_forward_gate = nn.Linear(dim, dim)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, tokens: Tensor, groups: Groups) -> Tensor:
        attended = self.merge(groups.attend_within(self.project(tokens), self.heads))
        tokens = tokens + self.attention_gate(tokens).sigmoid() * self.dropout(attended)
        gates, values = self.up(tokens).chunk(2, 1)
        return tokens + self.feed_forward_gate(tokens).sigmoid() * self.dropout(self.down(silu(gates) * values))


class ESASRec(Retriever):
    def __init__(self, shapes: RetrievalShapes, config: ModelConfig) -> None:
        super().__init__(shapes, config)
        self.input = EventInput(shapes, config)
        self.blocks = nn.ModuleList(LiGRLayer(shapes.dim, config) for _ in range(config.blocks))
        self.norm = nn.LayerNorm(shapes.dim)

    def read(self, history: Events, users: Tensor | None) -> Tensor:
        tokens = self.input(history, users)
        groups = Groups(history, self_attention=True, causal=True)
        for block in self.blocks:
            tokens = block(tokens, groups)
        return self.norm(tokens)
