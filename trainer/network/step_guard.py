"""Checks each step's loss for NaN. The host reads the result a few steps late, so as not to wait for the device."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from jagline.configs.common.errors import UserError


class Votes(NamedTuple):
    """What one rank asks all ranks to do. In a result, each is true if any rank has asked for it."""

    stop: bool = False  # A signal has come.
    save: bool = False  # `checkpoint.every_minutes` have passed.
    save_failed: bool = False


class StepResult(NamedTuple):
    step: int
    loss: float  # over all ranks
    votes: Votes


@dataclass
class _Pending:
    step: int
    sums: Tensor  # the loss and the votes, on the host once `copied` has passed
    copied: torch.cuda.Event | None


class StepGuard:
    """One all-reduce sums the loss and the votes, and the host reads it `run_ahead` steps later.

    Fused updates happen inside backward. So from a loss that is not finite until the host learns of it, the device
    itself zeroes the tables' gradients. Call `check` before anything leaves the device for good.
    """

    def __init__(self, world_size: int, device: torch.device, run_ahead: int) -> None:
        self._world_size = world_size
        self._run_ahead = run_ahead
        self._healthy = torch.ones((), dtype=torch.bool, device=device)
        # Every ballot is on the device already, so casting one copies nothing.
        ballots = map(Votes._make, product((False, True), repeat=len(Votes._fields)))
        self._ballots = {votes: torch.tensor(votes, dtype=torch.float32, device=device) for votes in ballots}
        self._pending: deque[_Pending] = deque()
        self._step = 0
        self._votes = Votes()

    def begin(self, step: int, votes: Votes) -> None:
        self._step = step
        self._votes = votes

    def protect(self, lookups: Sequence[Tensor]) -> None:
        """Makes the device zero these lookups' gradients once any loss has not been finite."""
        if self._run_ahead:
            for lookup in lookups:
                if lookup.requires_grad:
                    lookup.register_hook(lambda gradient: torch.where(self._healthy, gradient, 0.0))

    def post(self, loss: Tensor) -> None:
        """Starts summing this step's loss and votes. All ranks must call it, between forward and backward."""
        sums = torch.cat([loss.detach()[None], self._ballots[self._votes]])
        if self._world_size > 1:
            dist.all_reduce(sums)
        copied = None
        if self._run_ahead:
            self._healthy &= sums[0].isfinite()
        if sums.is_cuda:
            sums = sums.to("cpu", non_blocking=True)
            copied = torch.cuda.Event()
            copied.record()
        self._pending.append(_Pending(self._step, sums, copied))
        if not self._run_ahead:
            self.check()

    def check(self) -> None:
        """Waits for the device, and raises if any step so far was bad. One rank may call it alone."""
        for pending in self._pending:
            self._read(pending)

    def results(self, flush: bool = False) -> list[StepResult]:
        """Returns the steps that are due, each once, and the same ones on every rank. `flush` returns all so far."""
        count = len(self._pending) - (0 if flush else self._run_ahead)
        return [self._read(self._pending.popleft()) for _ in range(count)]

    def _read(self, pending: _Pending) -> StepResult:
        if pending.copied is not None:
            pending.copied.synchronize()
        total, *votes = pending.sums.tolist()
        if not math.isfinite(total):
            raise UserError(
                f"The loss is {total} at step {pending.step:,}, so training stopped before the step's update. Lower "
                "train.optimizer.lr or embedding.optimizer.lr, set train.clip_norm, or scale the inputs."
            )
        return StepResult(pending.step, total / self._world_size, Votes._make(map(bool, votes)))
