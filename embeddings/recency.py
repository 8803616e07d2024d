"""Tracks the step that last used each row of a fused kernel. The work is done for many steps at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jagline.embeddings.copying import to_device

_PENDING_LOOKUPS = 64
_PENDING_IDS = 1 << 20


class RecencyLog:
    """Records each step's indices without launching a kernel, and applies them when read or when many are pending."""

    def __init__(self, rows: int, feature_starts: Sequence[int], device: torch.device) -> None:
        self._steps = torch.zeros(rows, dtype=torch.int32, device=device)
        self._feature_starts = torch.tensor(feature_starts, device=device)
        self._pending: list[tuple[Tensor, Tensor, int]] = []
        self._pending_ids = 0

    def note(self, indices: Tensor, offsets: Tensor, step: int) -> None:
        self._pending.append((indices, offsets, step))
        self._pending_ids += indices.numel() + offsets.numel()
        if len(self._pending) >= _PENDING_LOOKUPS or self._pending_ids >= _PENDING_IDS:
            self.steps()

    def steps(self) -> Tensor:
        """Applies the pending lookups, and returns the live tensor of each row's last step, or 0 if it has none."""
        if self._pending:
            indices, offsets, steps = zip(*self._pending, strict=True)
            self._pending = []
            self._pending_ids = 0
            features = len(self._feature_starts)
            ids = torch.cat(indices)
            per_feature = torch.stack([bags[:: (len(bags) - 1) // features] for bags in offsets]).diff().flatten()
            # A run is the IDs of one feature in one step. This gives each ID's run.
            runs = torch.repeat_interleave(per_feature, output_size=len(ids))
            rows = ids + self._feature_starts.repeat(len(steps)).index_select(0, runs)
            per_run = to_device(torch.tensor(steps, dtype=torch.int32).repeat_interleave(features), ids.device)
            self._steps.scatter_reduce_(0, rows, per_run.index_select(0, runs), "amax")
        return self._steps
