"""ESMM (Ma et al. 2018): the tasks form a funnel, and each tower predicts one step given the step before.

The outputs are for the entire space: pCTR, then pCTR * pCVR, and so on. Tasks that are not binary stand outside it.
"""

from itertools import accumulate

import torch
from torch import Tensor, nn

from jagline.configs.common.errors import UserError
from jagline.configs.model import ModelConfig
from jagline.trainer.models.inputs import Inputs, Shapes
from jagline.trainer.models.layers import Pooled, flatten, tower


def logit_of_product(first: Tensor, second: Tensor) -> Tensor:
    """logit(sigmoid(a) * sigmoid(b)) = -log(e^-a + e^-b + e^-(a+b)), which forms no probability that could round."""
    return -torch.stack([-first, -second, -first - second]).logsumexp(0)


class ESMM(nn.Module):
    def __init__(self, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        if sum(shapes.binary) < 2:
            raise UserError(
                "model.name: esmm needs two or more tasks that are binary, such as click and then conversion. "
                "List them under `tasks` in the funnel's order, or choose another head."
            )
        self.pooled = Pooled(shapes, config)
        self.towers = nn.ModuleList(tower(self.pooled.width, config, outputs=width) for width in shapes.widths)
        self.funnel = [index for index, binary in enumerate(shapes.binary) if binary]

    def forward(self, inputs: Inputs) -> Tensor:
        features = flatten(*self.pooled(inputs))
        steps = [step(features).float() for step in self.towers]
        products = dict(zip(self.funnel, accumulate([steps[i] for i in self.funnel], logit_of_product), strict=True))
        return torch.cat([products.get(index, step) for index, step in enumerate(steps)], 1)
