"""Attention over jagged events. Rows of similar length form a group, and only a group is padded."""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from jagline.trainer.models.inputs import Events

# One more attention call costs about as much as this many query-key pairs.
_CPU_CALL_PAIRS = 6_000
_GPU_CALL_PAIRS = 4_000_000
# With a few queries per row, an event costs about as much as this many pairs.
_EVENT_PAIRS = 16


def cut_groups(costs: np.ndarray, call_cost: int) -> list[tuple[int, int]]:
    """Cuts falling costs into `(start, stop)` runs. A run ends before its padding costs more than another call."""
    runs = []
    start = 0
    while start < len(costs):
        waste = (costs[start] - costs[start:]).cumsum()
        stop = start + int(waste.searchsorted(call_cost, side="right"))
        runs.append((start, stop))
        start = stop
    return runs


class Groups:
    """The padded layout of one sequence in one batch, shared by all layers.

    A row without events gets one slot of zeros, so that attending to it gives zeros.
    """

    def __init__(self, events: Events, self_attention: bool, causal: bool = False) -> None:
        """With `causal`, a slot attends to itself and lower positions, so the padding at a row's end needs no mask."""
        self.causal = causal
        lengths = events.lengths.long().clamp(min=1)
        self.order: Tensor | None = None  # the rows, group after group
        if events.host_lengths is None:
            longest = cast(int, torch.cat([lengths, lengths.new_ones(1)]).max().item())  # symbolic: int() would fix it
            torch._check(longest >= 1)
            self.shapes = [(lengths.shape[0], longest)]
            first_slots = torch.arange(lengths.shape[0], device=lengths.device) * longest
            ragged = [True]
            group_lengths = [lengths]
        else:
            first_slots, ragged = self._plan(events.host_lengths, self_attention, lengths.device)
            group_lengths = list(lengths[self.order].split([rows for rows, _ in self.shapes]))
        self.slots = first_slots[events.rows] + events.positions
        self.masks = [
            torch.arange(longest, device=lengths.device) < own[:, None, None, None] if masked and not causal else None
            for (_, longest), own, masked in zip(self.shapes, group_lengths, ragged, strict=True)
        ]

    def _plan(self, lengths: np.ndarray, self_attention: bool, device: torch.device) -> tuple[Tensor, list[bool]]:
        """Sets the groups on the host. Returns each row's first slot, and which groups need a mask."""
        lengths = np.maximum(lengths.astype(np.int64), 1)
        order = np.argsort(-lengths, kind="stable")
        falling = lengths[order]
        costs = falling * (_EVENT_PAIRS + (falling if self_attention else 0))
        runs = cut_groups(costs, _CPU_CALL_PAIRS if device.type == "cpu" else _GPU_CALL_PAIRS)
        self.shapes = [(stop - start, int(falling[start])) for start, stop in runs] or [(0, 1)]
        padded = np.repeat([longest for _, longest in self.shapes], [rows for rows, _ in self.shapes])
        ranks = np.argsort(order)
        plan = torch.from_numpy(np.stack([order, ranks, (padded.cumsum() - padded)[ranks]]))
        if device.type == "cuda":
            plan = plan.pin_memory()
        self.order, self.ranks, first_slots = plan.to(device, non_blocking=True)
        return first_slots, [bool(falling[start] != falling[stop - 1]) for start, stop in runs] or [False]

    def pad(self, values: Tensor) -> list[Tensor]:
        """From `[events, width]` to one `[rows, longest, width]` per group."""
        sizes = [rows * longest for rows, longest in self.shapes]
        width = values.shape[1]
        padded = values.new_zeros(sum(sizes), width).index_copy_(0, self.slots, values)
        parts = padded.split(sizes) if len(sizes) > 1 else [padded]
        return [part.view(*shape, width) for part, shape in zip(parts, self.shapes, strict=True)]

    def attend_within(self, projected: Tensor, heads: int, attend: Callable[..., Tensor] | None = None) -> Tensor:
        """Self-attention in each row: from queries, keys and values `[events, 3 * width]` to `[events, width]`."""
        width = projected.shape[1] // 3
        results = []
        for group, mask in zip(self.pad(projected), self.masks, strict=True):
            parts = group.unflatten(2, (3, heads, width // heads)).unbind(2)
            queries, keys, values = (part.transpose(1, 2) for part in parts)
            attended = attend(queries, keys, values) if attend else self._attend(queries, keys, values, mask)
            results.append(attended.transpose(1, 2).reshape(-1, width))
        return torch.cat(results).index_select(0, self.slots)

    def running_sums(self, values: Tensor) -> Tensor:
        """For each event, the sum of its row's `values` up to its position."""
        return torch.cat([group.cumsum(1).flatten(0, 1) for group in self.pad(values)]).index_select(0, self.slots)

    def attend_from(self, queries: Tensor, events: Tensor, scale: float) -> Tensor:
        """For `queries` `[batch, n, width]`, the softmax-weighted means of their row's `events` `[events, width]`."""
        groups = self.pad(events)
        queries = queries[:, None]
        if self.order is None:
            return self._attend(queries, groups[0][:, None], groups[0][:, None], self.masks[0], scale)[:, 0]
        results = []
        asked = queries.index_select(0, self.order).split([rows for rows, _ in self.shapes])
        for own, group, mask in zip(asked, groups, self.masks, strict=True):
            keys = group[:, None]
            results.append(self._attend(own, keys, keys, mask, scale))
        return torch.cat(results).index_select(0, self.ranks).squeeze(1)

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float | None = None
    ) -> Tensor:
        if self.order is not None or mask is None:
            return scaled_dot_product_attention(queries, keys, values, mask, is_causal=self.causal, scale=scale)
        # Spelled out for export, where the fused operator would branch on a length that only the data gives.
        scores = queries @ keys.transpose(2, 3) * (scale or queries.shape[3] ** -0.5)
        return scores.masked_fill(~mask, -torch.inf).softmax(3) @ values
