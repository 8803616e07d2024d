"""The softmax over the rows of a request."""

import torch
from torch import Tensor


def softmax_loss(logits: Tensor, gains: Tensor, known: Tensor, requests: Tensor) -> Tensor:
    """[rows]: minus each row's gain times its log-probability within its request, whose rows lie side by side.

    Rows that are not `known` have no part in the softmax. No shape depends on the data, so a GPU's host never waits.
    """
    codes = (requests != requests.roll(1)).cumsum(0)
    lowest = torch.finfo(logits.dtype).min
    peaks = logits.new_full((len(logits) + 1,), lowest)
    peaks = peaks.scatter_reduce(0, codes, logits.detach().where(known, lowest), "amax")
    shifted = (logits - peaks[codes]).where(known, 0)
    terms = shifted.exp() * known
    zeros = torch.zeros_like(peaks)
    if logits.is_cuda:  # each of these sums in a fixed order on its own device only, and exact resuming needs that
        sums = zeros.index_put((codes,), terms, accumulate=True)[codes]
    else:
        sums = zeros.index_add(0, codes, terms).index_select(0, codes)
    return gains * (sums.where(known, 1).log() - shifted)
