"""Writes the parts of a model into a bundle or a delta."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from torch import Tensor

from jagline.batches.features.encoder import Encoder
from jagline.batches.side.table import SideTable
from jagline.configs.loading import config_values
from jagline.trainer.serving.bundle import DENSE, ENCODERS, BundleWriter
from jagline.trainer.serving.columns import input_columns
from jagline.trainer.serving.side_arrays import flatten_side_table
from jagline.trainer.serving.tables import TableRows, stored_rows

# Listed one by one, so that no path, address or credential of the run can reach a bundle.
_SECTIONS = ("tasks", "features", "sequences", "embedding", "model")
_KEYS = {"data": ("time", "text"), "train": ("batch_size",)}


def write_inputs(
    writer: BundleWriter, encoder: Encoder, side_tables: Sequence[SideTable], schema: pa.Schema | None
) -> None:
    """All that training never changes. `schema` is that of the training rows, where known."""
    values = config_values(encoder.config)
    config = {section: values[section] for section in _SECTIONS if section in values}
    config |= {part: {key: values[part][key] for key in keys if key in values[part]} for part, keys in _KEYS.items()}
    columns, joins = input_columns(encoder.config, side_tables, schema)
    writer.manifest |= {"columns": list(map(asdict, columns)), "config": config, "side_tables": []}
    writer.write(ENCODERS, encoder.statistics.to_bytes())
    for number, (side, added) in enumerate(joins):
        description, arrays = flatten_side_table(side, added)
        writer.manifest["side_tables"].append(
            description | {"file": writer.write(f"side-{number}.safetensors", arrays)}
        )


def write_dense(writer: BundleWriter, tensors: Mapping[str, Tensor]) -> None:
    """Takes the tensors named `model/...`. They are copied, since safetensors refuses tied weights."""
    model = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
        if name.startswith("model/")
    }
    writer.write(DENSE, safetensors.torch.save(model))


def write_table(
    writer: BundleWriter, name: str, weights: np.ndarray, keys: np.ndarray | None, removed: np.ndarray | None = None
) -> None:
    """As `TableRows`. Keys are stored in ascending order, so the file does not depend on the sharding."""
    if keys is not None:
        order = np.argsort(keys)
        weights, keys = weights[order], keys[order]
    rows = TableRows(
        stored_rows(weights, writer.manifest["dtype"]), keys, None if removed is None else np.sort(removed)
    )
    tables = writer.manifest.setdefault("tables", {})
    tables[name] = writer.write(f"table-{len(tables)}.safetensors", rows.to_arrays())
