"""Spreads distinct rows back out by their inverse indices. No torchrec here: serving does the same."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jagline.configs.common.grouping import group


def expand(rows: Tensor, inverse: Tensor) -> Tensor:
    """`rows[inverse]`, with a backward that a CPU can afford for millions of indices."""
    flat = inverse.flatten()
    expanded = _Expand.apply(rows, flat) if rows.requires_grad and rows.is_cpu else F.embedding(flat, rows)
    return expanded.view(*inverse.shape, rows.shape[1])


class _Expand(torch.autograd.Function):
    """PyTorch's own backward adds one index at a time. Sorted, they are one vectorised pooled sum."""

    @staticmethod
    def forward(context: Any, rows: Tensor, inverse: Tensor) -> Tensor:
        context.inverse, context.rows = inverse, len(rows)
        return rows.index_select(0, inverse)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        inverse = context.inverse.numpy()
        # An unused row is an empty bag, whose sum is zero.
        uses = np.bincount(inverse, minlength=context.rows)
        order, starts = torch.from_numpy(group(inverse)[0]), torch.from_numpy(uses.cumsum() - uses)
        return F.embedding_bag(order, gradients[0].contiguous(), starts, mode="sum"), None
