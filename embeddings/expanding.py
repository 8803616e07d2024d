"""Spreads distinct rows back over the places that use them. No torchrec here: serving does the same."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jagline.configs.common.grouping import group


def expand(rows: Tensor, places: Tensor) -> Tensor:
    """`rows[places]`, with a backward that a CPU can afford for millions of places."""
    flat = places.flatten()
    expanded = _Expand.apply(rows, flat) if rows.requires_grad and rows.is_cpu else F.embedding(flat, rows)
    return expanded.view(*places.shape, rows.shape[1])


class _Expand(torch.autograd.Function):
    """PyTorch's own backward adds one place at a time. Sorted, they are one vectorised pooled sum."""

    @staticmethod
    def forward(context: Any, rows: Tensor, places: Tensor) -> Tensor:
        context.places, context.shape = places, rows.shape
        return rows.index_select(0, places)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        order, used, starts = map(torch.from_numpy, group(context.places.numpy()))
        gradient = gradients[0].new_zeros(context.shape)
        if len(used):
            gradient.index_copy_(0, used, F.embedding_bag(order, gradients[0].contiguous(), starts, mode="sum"))
        return gradient, None
