"""Two towers (Yi et al. 2019): an MLP on the user's features, last item and mean item, against the item's vector."""

import torch
from torch import Tensor, nn

from jagline.configs.model import ModelConfig
from jagline.trainer.models.groups import Groups
from jagline.trainer.models.inputs import Events
from jagline.trainer.models.layers import tower
from jagline.trainer.models.retriever import RetrievalShapes, Retriever


class TwoTower(Retriever):
    def __init__(self, shapes: RetrievalShapes, config: ModelConfig) -> None:
        super().__init__(shapes, config)
        self.norm = nn.LayerNorm(shapes.dim)
        self.dropout = nn.Dropout(config.dropout)
        width = shapes.dim * (3 if shapes.user_width else 2)
        self.deep = tower(width, config, outputs=shapes.dim)
        self.linear = nn.Linear(width, shapes.dim, bias=False)

    def read(self, history: Events, users: Tensor | None) -> Tensor:
        last = self.dropout(self.norm(history.embeddings[:, 0]))
        mean = Groups(history, self_attention=False).running_sums(last) / (history.positions[:, None] + 1)
        parts = [last, mean]
        if users is not None:
            parts.append(users[history.rows])
        features = torch.cat(parts, 1)
        return self.linear(features) + self.deep(features)
