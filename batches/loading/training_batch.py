"""The batch that the trainer runs on: a DataclassBatch generated from the layout."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from jagline.batches.batch import DataclassBatch
from jagline.batches.encode.arrays import offsets_of
from jagline.batches.encode.collate import Collator, Jagged
from jagline.batches.encode.counts import IdCounts
from jagline.batches.keys import compiled
from jagline.batches.loading.loader import Span, Step
from jagline.batches.loading.prefetch import Prefetcher, mapped
from jagline.configs.layout import Layout

# FBGEMM gives each bag one warp, or one thread, so a table's distinct IDs in a single bag would be read one by one.
# The count is fixed because all ranks must send the same stride.
_BAGS_PER_TABLE = {"cuda": 4096, "cpu": 8}
_MAX_COLLATORS = 8  # Each collating thread holds one batch on top of what `data.prefetch` allows.


@dataclass(frozen=True)
class Position:
    """The part of a batch that stays on the host: where its rows come from, and sizes to read without a device sync."""

    rows: int  # without padding
    global_rows: int
    spans: list[Span]
    counts: dict[str, IdCounts]
    sequence_lengths: list[np.ndarray]
    nbytes: int  # the size of the batch's tensors on the host, which counts toward `data.prefetch`


class TrainingBatch(DataclassBatch):
    """The fields that every batch has.

    `batch_class` adds a KeyedJaggedTensor for each embedding collection, and the other arrays that `Collator` makes.
    """

    dense: Tensor  # This must come first, since `batch_size` is read from the first field.
    row_ids: Tensor
    labels: Tensor  # `labels` and `weights` are None in a batch without labels.
    weights: Tensor
    # Each row's group for grouped metrics or, under a listwise loss, its request. It is None if neither applies.
    groups: Tensor
    position: Position


def batch_class(collator: Collator) -> type[TrainingBatch]:
    fields = {name: KeyedJaggedTensor if kind is Jagged else Tensor for name, kind in collator.outputs().items()}
    return TrainingBatch.from_fields("Batch", TrainingBatch.__annotations__ | fields)


def keyed_jagged(jagged: Jagged) -> KeyedJaggedTensor:
    per_key = jagged.lengths.sum(1, np.int32)
    return KeyedJaggedTensor(
        jagged.keys,
        torch.from_numpy(jagged.values),
        None if jagged.weights is None else torch.from_numpy(jagged.weights),
        torch.from_numpy(jagged.lengths.ravel()),
        stride=jagged.lengths.shape[1],
        # With these two given, TorchRec never computes them on the device and copies them back.
        length_per_key=per_key.tolist(),
        offset_per_key=offsets_of(per_key).tolist(),
    )


def split_into_bags(jagged: Jagged, bags: int) -> Jagged:
    """Cuts each key's IDs into `bags` bags of nearly equal length. The IDs keep their order."""
    quotient, remainder = np.divmod(jagged.lengths.sum(1, np.int32, keepdims=True), bags)
    return replace(jagged, lengths=quotient + (np.arange(bags, dtype=np.int32) < remainder))


def _held_bytes(array: np.ndarray | Jagged, pinned: bool) -> int:
    """Returns the memory that the array takes up. PyTorch rounds each pinned allocation up to a power of two."""
    parts = [array.values, array.lengths, array.weights] if isinstance(array, Jagged) else [array]
    sizes = [part.nbytes for part in parts if part is not None and part.size]
    return sum(1 << (size - 1).bit_length() for size in sizes) if pinned else sum(sizes)


class BatchMaker:
    """Collates steps into batches. They stay on the host, in pinned memory if `device` is a GPU."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._collator = Collator(layout, layout.collections())
        self._device = device
        self.batch_class = batch_class(self._collator)
        self._unpooled = {collection.name for collection in layout.collections() if collection.kind != "pooled"}

    def make(self, step: Step) -> TrainingBatch:
        # The rows come from a stream, so no `WindowReader` has reported this work beforehand.
        if not step.spans:
            compiled.count_work(step.block.nbytes // 4)
        arrays = self._collator.collate(step.block)
        values: dict[str, Any] = {}
        nbytes = 0
        for name, array in arrays.items():
            if isinstance(array, Jagged) and name in self._unpooled:
                array = split_into_bags(array, _BAGS_PER_TABLE[self._device.type])
            values[name] = keyed_jagged(array) if isinstance(array, Jagged) else torch.from_numpy(array)
            nbytes += _held_bytes(array, pinned=self._device.type == "cuda")
        lengths = [sequence.lengths for sequence in step.block.sequences]
        values["position"] = Position(step.rows, step.global_rows, step.spans, step.counts, lengths, nbytes)
        batch = self.batch_class(**values)
        if self._device.type != "cuda":
            return batch
        # A new thread starts on GPU 0, and would open a CUDA context there.
        with torch.cuda.device(self._device):
            return batch.pin_memory()

    def prefetched(
        self, steps: Generator[Step, None, None], limit_bytes: int, cores: int = 1
    ) -> Prefetcher[TrainingBatch]:
        workers = min(max(cores // 2, 1), _MAX_COLLATORS)  # The other half of the cores decode.
        return Prefetcher(mapped(self.make, steps, workers), limit_bytes, lambda batch: batch.position.nbytes)
