"""TorchRec's TrainPipelineSparseDist, always run until it is empty so that no batch leaks into the next use."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.distributed.train_pipeline.runtime_forwards import PipelinedForward
from torchrec.distributed.types import ShardedModule

from jagline.batches.loading.training_batch import TrainingBatch
from jagline.embeddings import internals
from jagline.trainer.network.annotations import SkippedSpans, span
from jagline.trainer.network.optimizer import DenseOptimizer
from jagline.trainer.runtime.timing import Timers

# TorchRec calls a function that torch has deprecated, and users can do nothing about the warning.
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)


class Pipeline(TrainPipelineSparseDist):
    """A pipeline whose `progress` returns each batch, on the device, with its outputs. It reads two batches ahead."""

    def __init__(self, model: nn.Module, optimizer: DenseOptimizer, device: torch.device, timers: Timers) -> None:
        super().__init__(model, optimizer, device, custom_model_fwd=self._run_model)
        self._root = model
        self._timers = timers
        self._verified = False
        self._skipped_spans = SkippedSpans()
        if device.type == "cpu":
            internals.skip_streams(self)

    def progress(self, dataloader_iter: Iterator[TrainingBatch]) -> tuple[TrainingBatch, Tensor]:
        with self._skipped_spans:
            batch, outputs = super().progress(dataloader_iter)
        return batch, outputs

    def start_sparse_data_dist(self, batch: TrainingBatch, context: Any) -> None:
        with self._timers.measure("communication"):
            super().start_sparse_data_dist(batch, context)

    def wait_sparse_data_dist(self, context: Any) -> None:
        with self._timers.measure("communication"):
            super().wait_sparse_data_dist(context)

    def _backward(self, losses: Tensor) -> None:
        with span("## backward ##"):
            losses.backward()  # TorchRec would first sum our single loss, which costs a kernel each way.

    def _run_model(self, batch: TrainingBatch) -> tuple[Tensor, tuple[TrainingBatch, Tensor]]:
        if not self._verified:
            assert_pipelined(self._root)
            self._verified = True
            if dist.get_world_size() == 1:
                for module in self._root.modules():
                    if isinstance(module, ShardedModule):
                        internals.keep_ids_local(module)
        loss, logits = self._root(batch)
        return loss, (batch, logits)


def assert_pipelined(model: nn.Module) -> None:
    """Raises unless every sharded module is pipelined. TorchRec turns pipelining off with no more than a warning."""
    for name, module in model.named_modules():
        if isinstance(module, ShardedModule) and not isinstance(module.forward, PipelinedForward):
            raise RuntimeError(f"The sharded module {name} is not pipelined.")
