"""FinalMLP (Mao et al. 2023): two MLPs on differently gated features, joined by multi-head bilinear fusion."""

import math

import torch
from torch import Tensor, nn

from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.model import ModelConfig
from jagline.trainer.models.inputs import Inputs, Shapes
from jagline.trainer.models.layers import Pooled, flatten, mlp, tower


class FeatureGate(nn.Module):
    """Gives each input a factor between 0 and 2: from the context fields or, without any, the same for all rows."""

    context: Tensor

    def __init__(self, width: int, key: str, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        names = getattr(config, key)
        for name in names:
            if name not in shapes.fields:
                raise UserError(f"model.{key}: {name!r} is not an embedded feature. {suggestion(name, shapes.fields)}")
        context = torch.tensor([shapes.fields.index(name) for name in names], dtype=torch.long)
        self.register_buffer("context", context, persistent=False)
        gate_config = config.replace(dropout=0.0, batch_norm=False)
        self.steer = tower(len(names) * shapes.dim, gate_config, config.gate_hidden, width) if names else None
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, fields: Tensor) -> Tensor:
        if self.steer is None:
            return 2 * self.bias.sigmoid()
        return 2 * (self.bias + self.steer(fields.index_select(1, self.context).flatten(1))).sigmoid()


class BilinearFusion(nn.Module):
    """Computes b + u.x + v.y + the sum over heads of x_h W_h y_h, where each head takes its own slice of x and y."""

    makes_logits = True  # so it stays in fp32 under mixed precision

    def __init__(self, first: int, second: int, heads: int | None, outputs: int) -> None:
        super().__init__()
        heads = heads or math.gcd(first, second, 4)
        if first % heads or second % heads:
            raise UserError(
                f"model.fusion_heads: {heads} must divide the last widths of both streams, {first} and {second}."
            )
        self.linear = nn.Linear(first + second, outputs)
        self.weight = nn.Parameter(
            torch.randn(heads, first // heads, outputs, second // heads) / math.sqrt(first * second)
        )

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        heads, first_slice, outputs, second_slice = self.weight.shape
        first_times_weight = first.unflatten(1, (heads, first_slice)).transpose(0, 1) @ self.weight.flatten(2)
        products = first_times_weight.unflatten(2, (outputs, second_slice)).transpose(0, 1)
        products = products * second.unflatten(1, (heads, 1, second_slice))
        return self.linear(torch.cat([first, second], 1)) + products.sum((1, 3))


class FinalMLP(nn.Module):
    def __init__(self, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        self.pooled = Pooled(shapes, config)
        width = self.pooled.width
        dropout = config.dropout if config.second_dropout is None else config.second_dropout
        self.first_gate = FeatureGate(width, "first_context", shapes, config)
        self.second_gate = FeatureGate(width, "second_context", shapes, config)
        self.first = mlp(width, config)
        self.second = mlp(width, config.replace(dropout=dropout), config.second_hidden)
        self.fusion = BilinearFusion(self.first.outputs, self.second.outputs, config.fusion_heads, shapes.outputs)

    def forward(self, inputs: Inputs) -> Tensor:
        features = flatten(*self.pooled(inputs))
        first = self.first(features * self.first_gate(inputs.fields))
        second = self.second(features * self.second_gate(inputs.fields))
        return self.fusion(first, second)
