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
    """Cuts the rows' costs, which are sorted from high to low, into `(start, stop)` runs.

    Each row is padded to the first of its run, and a run ends before its padding costs more than another call would.
    """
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

    A row without events gets one slot of zeros, so that attending to it gives zeros. While exporting, the lengths are
    not known on the host, and all rows form one group.

    Attributes:
        causal: Whether a slot attends only to itself and lower positions, so that padding needs no mask.
        shapes: Each group's number of rows, and the length to which they are padded.
        order: The batch's rows, group after group. It is None while exporting.
        ranks: The inverse of `order`, which puts results back in the batch's order.
        slots: Each event's index among the padded slots of all groups.
        masks: Which slots of each group hold an event, or None if the group needs no mask.
    """

    def __init__(self, events: Events, self_attention: bool, causal: bool = False) -> None:
        self.causal = causal
        lengths = events.lengths.long().clamp(min=1)
        self.order: Tensor | None = None
        if events.host_lengths is None:
            # This is a symbolic size, which int() would freeze at the value of the traced example.
            longest = cast(int, torch.cat([lengths, lengths.new_ones(1)]).max().item())
            torch._check(longest >= 1)
            self.shapes = [(lengths.shape[0], longest)]
            first_slots = torch.arange(lengths.shape[0], device=lengths.device) * longest
            has_padding = [True]
            group_lengths = [lengths]
        else:
            first_slots, has_padding = self._plan(events.host_lengths, self_attention, lengths.device)
            group_lengths = list(lengths[self.order].split([rows for rows, _ in self.shapes]))
        self.slots = first_slots[events.rows] + events.positions
        self.masks: list[Tensor | None] = []
        for (_, longest), row_lengths, is_padded in zip(self.shapes, group_lengths, has_padding, strict=True):
            if is_padded and not causal:
                self.masks.append(torch.arange(longest, device=lengths.device) < row_lengths[:, None, None, None])
            else:
                self.masks.append(None)

    def _plan(self, lengths: np.ndarray, self_attention: bool, device: torch.device) -> tuple[Tensor, list[bool]]:
        """Chooses the groups on the host. Returns each row's first slot, and whether each group has any padding."""
        lengths = np.maximum(lengths.astype(np.int64), 1)
        order = np.argsort(-lengths, kind="stable")
        sorted_lengths = lengths[order]
        costs = sorted_lengths * (_EVENT_PAIRS + (sorted_lengths if self_attention else 0))
        runs = cut_groups(costs, _CPU_CALL_PAIRS if device.type == "cpu" else _GPU_CALL_PAIRS)
        self.shapes = [(stop - start, int(sorted_lengths[start])) for start, stop in runs] or [(0, 1)]
        padded = np.repeat([longest for _, longest in self.shapes], [rows for rows, _ in self.shapes])
        ranks = np.argsort(order)
        starts = padded.cumsum() - padded
        plan = torch.from_numpy(np.stack([order, ranks, starts[ranks]]))  # stacked, for a single copy to the device
        if device.type == "cuda":
            plan = plan.pin_memory()
        self.order, self.ranks, first_slots = plan.to(device, non_blocking=True)
        has_padding = [bool(sorted_lengths[start] != sorted_lengths[stop - 1]) for start, stop in runs] or [False]
        return first_slots, has_padding

    def pad(self, values: Tensor) -> list[Tensor]:
        """Turns `[events, width]` into one `[rows, longest, width]` for each group."""
        sizes = [rows * longest for rows, longest in self.shapes]
        width = values.shape[1]
        padded = values.new_zeros(sum(sizes), width).index_copy_(0, self.slots, values)
        parts = padded.split(sizes) if len(sizes) > 1 else [padded]
        return [part.view(*shape, width) for part, shape in zip(parts, self.shapes, strict=True)]

    def attend_within(self, projected: Tensor, heads: int, attend: Callable[..., Tensor] | None = None) -> Tensor:
        """Turns queries, keys and values `[events, 3 * width]` into `[events, width]`, attending within each row."""
        width = projected.shape[1] // 3
        results = []
        for group, mask in zip(self.pad(projected), self.masks, strict=True):
            parts = group.unflatten(2, (3, heads, width // heads)).unbind(2)
            queries, keys, values = (part.transpose(1, 2) for part in parts)
            attended = attend(queries, keys, values) if attend else self._attend(queries, keys, values, mask)
            results.append(attended.transpose(1, 2).reshape(-1, width))
        return torch.cat(results).index_select(0, self.slots)

    def running_sums(self, values: Tensor) -> Tensor:
        """Returns for each event the sum of its row's `values` up to its position."""
        return torch.cat([group.cumsum(1).flatten(0, 1) for group in self.pad(values)]).index_select(0, self.slots)

    def attend_from(self, queries: Tensor, events: Tensor, scale: float) -> Tensor:
        """Returns for `queries` `[batch, n, width]` the softmax-weighted means of their row's `events`."""
        groups = self.pad(events)
        queries = queries[:, None]
        if self.order is None:
            keys = groups[0][:, None]
            return self._attend(queries, keys, keys, self.masks[0], scale)[:, 0]
        results = []
        queries_by_group = queries.index_select(0, self.order).split([rows for rows, _ in self.shapes])
        for group_queries, group, mask in zip(queries_by_group, groups, self.masks, strict=True):
            keys = group[:, None]
            results.append(self._attend(group_queries, keys, keys, mask, scale))
        return torch.cat(results).index_select(0, self.ranks).squeeze(1)

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float | None = None
    ) -> Tensor:
        if self.order is not None or mask is None:
            return scaled_dot_product_attention(queries, keys, values, mask, is_causal=self.causal, scale=scale)
        # Spelled out for export, where the fused operator would branch on a length that only the data gives.
        scores = queries @ keys.transpose(2, 3) * (scale or queries.shape[3] ** -0.5)
        return scores.masked_fill(~mask, -torch.inf).softmax(3) @ values
