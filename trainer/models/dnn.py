"""An MLP over the concatenated features (Covington et al. 2016)."""

from torch import Tensor, nn

from jagline.configs.model import ModelConfig
from jagline.trainer.models.inputs import Inputs, Shapes
from jagline.trainer.models.layers import Pooled, flatten, tower


class DNN(nn.Module):
    def __init__(self, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        self.pooled = Pooled(shapes, config)
        self.deep = tower(self.pooled.width, config, outputs=shapes.outputs)

    def forward(self, inputs: Inputs) -> Tensor:
        return self.deep(flatten(*self.pooled(inputs)))
