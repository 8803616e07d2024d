"""SASRec (Kang and McAuley 2018): causal self-attention over the history."""

from torch import Tensor, nn

from jagline.configs.model import ModelConfig
from jagline.trainer.models.attention import TransformerLayer
from jagline.trainer.models.groups import Groups
from jagline.trainer.models.inputs import Events
from jagline.trainer.models.retriever import EventInput, RetrievalShapes, Retriever


class SASRec(Retriever):
    def __init__(self, shapes: RetrievalShapes, config: ModelConfig) -> None:
        super().__init__(shapes, config)
        self.input = EventInput(shapes, config)
        self.blocks = nn.ModuleList(TransformerLayer(config.replace(width=shapes.dim)) for _ in range(config.blocks))
        self.norm = nn.LayerNorm(shapes.dim)

    def read(self, history: Events, users: Tensor | None) -> Tensor:
        tokens = self.input(history, users)
        groups = Groups(history, self_attention=True, causal=True)
        for block in self.blocks:
            tokens = block(tokens, groups)
        return self.norm(tokens)
