"""TorchRec's TrainPipelineSparseDist, always run until it is empty so that no batch leaks into the next use."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.distributed.train_pipeline.runtime_forwards import PipelinedForward
from torchrec.distributed.types import ShardedModule

from jagline.trainer.runtime.timing import Timers

# TorchRec calls a function that torch has deprecated, and users can do nothing about the warning.
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)


class Pipeline(TrainPipelineSparseDist):
    """`before_backward` gets each training loss, and may raise: fused updates happen inside backward."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        device: torch.device,
        timers: Timers,
        before_backward: Callable[[Tensor], None],
    ) -> None:
        super().__init__(model, optimizer, device, custom_model_fwd=self._run_model)
        self._root, self._timers, self._before_backward = model, timers, before_backward
        self._verified = False

    def run(self, batches: Iterable[Any]) -> Iterator[tuple[Any, Tensor]]:
        """Each batch, on the device, with its logits. It reads two batches ahead."""
        source = self._timed(iter(batches))
        while True:
            try:
                yield self.progress(source)
            except StopIteration:
                return

    def start_sparse_data_dist(self, batch: Any, context: Any) -> None:
        with self._timers.measure("communication"):
            super().start_sparse_data_dist(batch, context)

    def wait_sparse_data_dist(self, context: Any) -> None:
        with self._timers.measure("communication"):
            super().wait_sparse_data_dist(context)

    def _timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self._timers.measure("data"):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def _run_model(self, batch: Any) -> tuple[Tensor, tuple[Any, Tensor]]:
        if not self._verified:
            assert_pipelined(self._root)
            self._verified = True
        loss, logits = self._root(batch)
        if self._root.training:
            with self._timers.measure("communication"):
                self._before_backward(loss.detach())
        return loss, (batch, logits)


def assert_pipelined(model: nn.Module) -> None:
    """TorchRec turns pipelining off with no more than a warning."""
    for name, module in model.named_modules():
        if isinstance(module, ShardedModule) and not isinstance(module.forward, PipelinedForward):
            raise RuntimeError(f"The sharded module {name} is not pipelined.")
