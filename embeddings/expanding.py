"""Expands distinct rows by their inverse indices. This module does not import torchrec, since serving uses it too."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jagline.batches.keys import compiled
from jagline.batches.keys.grouping import group


def expand(rows: Tensor, inverse: Tensor) -> Tensor:
    """Returns `rows[inverse]`, with a backward that is fast on a CPU even for millions of indices."""
    flat = inverse.flatten()
    expanded = _Expand.apply(rows, flat) if rows.requires_grad and rows.is_cpu else F.embedding(flat, rows)
    return expanded.view(*inverse.shape, rows.shape[1])


class _Expand(torch.autograd.Function):
    """Replaces PyTorch's backward, which adds one index at a time, by a Numba kernel or by a sort and a pooled sum."""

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
        order = torch.from_numpy(group(inverse).order)
        starts = torch.from_numpy(uses.cumsum() - uses)
        return F.embedding_bag(order, gradient, starts, mode="sum"), None
