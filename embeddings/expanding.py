"""Spreads distinct rows back out by their inverse indices. No torchrec here: serving does the same."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jagline.batches.keys import compiled
from jagline.batches.keys.grouping import group


def expand(rows: Tensor, inverse: Tensor) -> Tensor:
    """`rows[inverse]`, with a backward that a CPU can afford for millions of indices."""
    flat = inverse.flatten()
    expanded = _Expand.apply(rows, flat) if rows.requires_grad and rows.is_cpu else F.embedding(flat, rows)
    return expanded.view(*inverse.shape, rows.shape[1])


class _Expand(torch.autograd.Function):
    """PyTorch's own backward adds one index at a time. Without Numba, they are sorted into one pooled sum."""

    @staticmethod
    def forward(context: Any, rows: Tensor, inverse: Tensor) -> Tensor:
        context.inverse = inverse
        context.rows = len(rows)
        return rows.index_select(0, inverse)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        inverse = context.inverse.numpy()
        gradient = gradients[0].contiguous()
        if compiled.active() and gradient.dtype == torch.float32:
            from jagline.batches.keys import kernels

            sums = gradient.new_zeros(context.rows, gradient.shape[1])
            kernels.add_rows(gradient.numpy(), inverse, sums.numpy())
            return sums, None
        # An unused row is an empty bag, whose sum is zero.
        uses = np.bincount(inverse, minlength=context.rows)
        order = torch.from_numpy(group(inverse)[0])
        starts = torch.from_numpy(uses.cumsum() - uses)
        return F.embedding_bag(order, gradient, starts, mode="sum"), None
