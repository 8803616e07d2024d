"""The listwise loss: a softmax over the rows of each request."""

import torch
from torch import Tensor


def softmax_loss(logits: Tensor, gains: Tensor, known: Tensor, requests: Tensor) -> Tensor:
    """Returns `[rows]`: minus each row's gain times its log-probability within its request.

    The rows of a request must lie next to each other. Rows that are not `known` have no part in the softmax. No shape
    depends on the data, so the host never waits for a GPU.
    """
    request_indices = (requests != requests.roll(1)).cumsum(0)
    lowest = torch.finfo(logits.dtype).min
    maxima = logits.new_full((len(logits) + 1,), lowest)
    maxima = maxima.scatter_reduce(0, request_indices, logits.detach().where(known, lowest), "amax")
    shifted = (logits - maxima[request_indices]).where(known, 0)
    terms = shifted.exp() * known
    zeros = torch.zeros_like(maxima)
    # Exact resuming needs sums in a fixed order, which only index_put has on CUDA, and only index_add on the CPU.
    if logits.is_cuda:
        sums = zeros.index_put((request_indices,), terms, accumulate=True)[request_indices]
    else:
        sums = zeros.index_add(0, request_indices, terms).index_select(0, request_indices)
    return gains * (sums.where(known, 1).log() - shifted)
