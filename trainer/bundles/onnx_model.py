"""Exports the tables and the head as one ONNX graph, which goes from row numbers to scores."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jagline.batches.encode.arrays import offsets_of
from jagline.configs.common.errors import UserError
from jagline.configs.common.extras import require_extra
from jagline.trainer.bundles.bundle import ONNX, BundleWriter
from jagline.trainer.bundles.row_model import RowModel
from jagline.trainer.models.inputs import Events, Inputs

_TOLERANCE = 1e-4
_INLINE_BYTES = 1 << 30  # larger weights go in a file of their own, as a protobuf cannot exceed 2 GiB


class _Graph(nn.Module):
    """The model in a form that `torch.export` can trace.

    All tables lie in one matrix, already projected to the head's dimension. Its first row is zeros, for IDs that have
    no row.
    """

    matrix: Tensor

    def __init__(self, model: RowModel, names: list[str]) -> None:
        super().__init__()
        self.head = model.weights.dense.head
        self._layout = model.encoder.layout
        self._names = names
        self._tasks = model.tasks
        self.calibration = model.weights.dense.calibration
        dim = self._layout.dim
        projections = model.weights.dense.embedder.projections
        parts = [torch.zeros(1, dim)]
        for name, spec in self._layout.tables.items():
            weights = torch.from_numpy(model.weights.tables.weights(name))
            parts.append(weights if spec.dim == dim else projections[str(spec.dim)](weights))
        starts = offsets_of(np.array([len(part) for part in parts]))[1:].tolist()
        self._starts = dict(zip(self._layout.tables, starts, strict=False))
        self.register_buffer("matrix", torch.cat(parts))

    def forward(self, tensors: list[Tensor]) -> Tensor:
        inputs = dict(zip(self._names, tensors, strict=True))
        layout = self._layout
        batch_size = inputs["dense"].shape[0]
        fields = [self._embed(inputs["single_rows"], [field.table for field in layout.one_hot])]
        for number, field in enumerate(layout.multi_hot):
            rows, weights, lengths = (inputs[f"bag_{number}_{part}"] for part in ("rows", "weights", "lengths"))
            entries = self._embed(rows[:, None], [field.table]) * weights[:, None, None]
            owners = _row_of_each_entry(lengths, rows.shape[0])[:, None, None].expand_as(entries)
            fields.append(entries.new_zeros(batch_size, 1, layout.dim).scatter_add(0, owners, entries))
        sequences = []
        for number, spec in enumerate(layout.sequences):
            rows, numbers, buckets, lengths = (
                inputs[f"sequence_{number}_{part}"] for part in ("rows", "numbers", "time_buckets", "lengths")
            )
            owners = _row_of_each_entry(lengths, rows.shape[0])
            positions = torch.arange(rows.shape[0]) - (lengths.cumsum(0) - lengths).index_select(0, owners)
            sequences.append(Events(self._embed(rows, list(spec.tables)), numbers, buckets, lengths, owners, positions))
        logits = self.head(Inputs(torch.cat(fields, 1), inputs["dense"], sequences))
        return self._tasks.link(self.calibration(logits.reshape(batch_size, self._tasks.width)))

    def _embed(self, rows: Tensor, tables: list[str]) -> Tensor:
        if not tables:
            return self.matrix.new_zeros(rows.shape[0], 0, self._layout.dim)
        starts = torch.tensor([self._starts[table] for table in tables])
        # The row number -1 means an ID without a row. It is sent to the row of zeros.
        return F.embedding((rows + starts) * (rows >= 0).long(), self.matrix)


def _row_of_each_entry(lengths: Tensor, entries: int) -> Tensor:
    """Returns the batch row of each entry of a jagged tensor.

    ONNX has no `repeat_interleave`, so it counts the rows that end at or before the entry.
    """
    ends = lengths.new_zeros(entries + 1).scatter_add(0, lengths.cumsum(0), torch.ones_like(lengths))
    return ends.cumsum(0)[:entries]


def require_packages() -> None:
    require_extra("onnx", "ONNX export", "onnx", "onnxruntime", "onnxscript")


def write_checked(writer: BundleWriter, model: RowModel, rows: pa.Table, scores: np.ndarray) -> float:
    """Adds the graph to the bundle, and checks it with onnxruntime.

    Returns the largest difference from `scores`, for `rows` as one batch and for the first row alone.
    """
    import onnxruntime

    example = _tracing_inputs(model.onnx_inputs(rows[:1]))
    graph = _Graph(model, list(example)).eval()
    sizes = {name: torch.export.Dim(name) for name in set(map(_first_axis, example))}
    try:
        with _quiet():
            shapes = ([{0: sizes[_first_axis(name)]} for name in example],)
            exported = torch.export.export(graph, (list(example.values()),), dynamic_shapes=shapes)
            program: Any = torch.onnx.export(
                exported, input_names=list(example), output_names=["scores"], dynamo=True, verbose=False
            )
    except Exception as error:
        reason = " ".join(str(error).split()[:60])
        raise UserError(f"The head {model.encoder.config.model.name} cannot become ONNX: {reason}") from error
    for node in program.model.graph.all_nodes():  # their stack traces name this machine's files
        node.metadata_props.clear()
    program.model.graph.metadata_props.clear()
    program.save(writer.folder.path / ONNX, external_data=graph.matrix.nbytes > _INLINE_BYTES)
    for file in sorted(writer.folder.path.glob(f"{ONNX}*")):
        writer.folder.add(file.name)
    session = onnxruntime.InferenceSession(writer.folder.path / ONNX, providers=["CPUExecutionProvider"])
    onnx_scores = [session.run(None, model.onnx_inputs(part))[0] for part in (rows, rows[:1])]
    gap = model.tasks.largest_gap(np.concatenate(onnx_scores), np.concatenate([scores, scores[:1]]))
    if not gap <= _TOLERANCE:
        raise UserError(f"The ONNX model's scores differ from the bundle's by up to {gap:.2g}. Export without --onnx.")
    return gap


def _first_axis(name: str) -> str:
    """Returns the name of the input's dynamic first axis. Inputs that share the name must have the same length."""
    per_row = name in ("dense", "single_rows") or name.endswith("_lengths")
    return "batch" if per_row else "_".join([*name.split("_")[:2], "entries"])


def _tracing_inputs(like: dict[str, np.ndarray]) -> dict[str, Tensor]:
    """Returns inputs shaped as `like`, for three rows with seven entries in all.

    The tracer would treat a size of 0 or 1 as a constant.
    """
    example = {}
    for name, array in like.items():
        zeros = np.zeros((3 if _first_axis(name) == "batch" else 7, *array.shape[1:]), array.dtype)
        example[name] = torch.tensor([2, 1, 4]) if name.endswith("_lengths") else torch.from_numpy(zeros)
    return example


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences the exporter's logs and warnings."""
    levels = {log: log.level for log in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    try:
        for log in levels:
            log.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for log, level in levels.items():
            log.setLevel(level)
