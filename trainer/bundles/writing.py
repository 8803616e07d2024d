"""Writes the parts of a model into a bundle or a delta."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.torch
from torch import Tensor

from jagline.batches.features.encoder import Encoder
from jagline.batches.side.table import SideTable
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.configs.events import EventsConfig
from jagline.configs.loading import config_values
from jagline.configs.run import RunConfig
from jagline.embeddings.checkpoint.state import StoredTables, host_copies
from jagline.trainer.bundles.bundle import DENSE, ENCODERS, MODEL, Bundle, BundleWriter
from jagline.trainer.bundles.columns import InputColumn, input_columns
from jagline.trainer.bundles.side_arrays import flatten_side_table
from jagline.trainer.bundles.tables import TableRows, stored_rows
from jagline.trainer.runs.folder import Checkpoint
from jagline.trainer.runs.inputs import open_side_tables
from jagline.trainer.runs.sealed_folder import appearing

# The config's sections and keys that a bundle keeps. It is an allow-list, so that no path, address or credential of the
# run can reach a bundle.
_SECTIONS = ("tasks", "features", "sequences", "transforms", "embedding", "model", "prepare")
_KEYS = {
    "data": ("time", "group", "weight", "text", "contract"),
    "train": ("batch_size", "calibrate"),
    "events": tuple(key for key in EventsConfig.model_fields if key not in ("items", "memory")),
}
_SAFETENSORS_TYPES = {"int64": "I64", "float32": "F32", "float16": "F16", "uint8": "U8"}


def side_tables_of(config: RunConfig, source: Source | None) -> list[SideTable]:
    """Returns the side tables that `source` has already read, or else reads them from their files."""
    if opened := getattr(source, "side_tables", None):
        return list(opened)
    try:
        return open_side_tables(config)
    except UserError as error:
        raise UserError(f"{error} A bundle holds the side tables: if they have moved, set data.joins=[...].") from None


def write_inputs(
    writer: BundleWriter, encoder: Encoder, side_tables: Sequence[SideTable], schema: pa.Schema | None
) -> tuple[list[InputColumn], list[SideTable]]:
    """Writes the parts that training never changes: the config, the encoders and the side tables.

    `schema` is that of the training rows, where it is known. Returns the columns that a request must give, and the side
    tables that the bundle holds.
    """
    values = config_values(encoder.config)
    config = {section: values[section] for section in _SECTIONS if section in values}
    for section in _KEYS.keys() & values.keys():
        config[section] = {key: value for key, value in values[section].items() if key in _KEYS[section]}
    columns, joins = input_columns(encoder.config, side_tables, schema)
    writer.manifest |= {"columns": list(map(asdict, columns)), "config": config, "side_tables": []}
    writer.write(ENCODERS, encoder.statistics.for_scoring().to_bytes())
    for number, (side, added) in enumerate(joins):
        description, arrays = flatten_side_table(side, added)
        writer.manifest["side_tables"].append(
            description | {"file": writer.write(f"side-{number}.safetensors", arrays)}
        )
    return columns, [side for side, _ in joins]


def write_weights(
    writer: BundleWriter, encoder: Encoder, checkpoint: Checkpoint, rows: int = 1
) -> dict[str, np.ndarray]:
    """Writes a checkpoint's tables and dense weights.

    Returns a sample of about `rows` IDs from each dynamic table, with which to check the bundle.
    """
    writer.manifest["shares"] = (checkpoint.progress.best or {}).get("shares")
    if not checkpoint.rank_folders:
        return {}
    stored = StoredTables(checkpoint.rank_folders)
    write_dense(writer, stored.others())
    dynamic_ids = {}
    for name, spec in encoder.layout.tables.items():
        weights, ids = stored.weights(name)
        if not spec.dynamic:
            write_table(writer, name, (spec.rows, spec.dim), [(None, weights[: spec.rows].numpy())], keyed=False)
        elif ids is None:
            write_table(writer, name, (0, spec.dim), [], keyed=True)
        else:
            keys, order = ids.sort()
            write_table(writer, name, (len(ids), spec.dim), [(keys.numpy(), weights[order].numpy())], keyed=True)
            dynamic_ids[name] = ids.numpy()[:: max(len(ids) // rows, 1)].copy()
    return dynamic_ids


def write_bundle(checkpoint: Checkpoint, encoder: Encoder, path: Path) -> Bundle:
    """Writes a checkpoint as a float32 bundle, without the checks and the item index of an export."""
    with appearing(path) as folder:
        writer = BundleWriter(folder, kind=MODEL, step=checkpoint.progress.model_step, dtype="fp32")
        write_inputs(writer, encoder, side_tables_of(encoder.config, None), None)
        write_weights(writer, encoder, checkpoint)
        writer.seal()
    return Bundle(path)


def write_dense(writer: BundleWriter, tensors: Mapping[str, Tensor]) -> None:
    """Writes the tensors named `model/...`. They are copied first, since safetensors refuses tied weights."""
    model = {name: tensor for name, tensor in tensors.items() if name.startswith("model/")}
    writer.write(DENSE, safetensors.torch.save(host_copies(model)))


def write_table(
    writer: BundleWriter,
    name: str,
    shape: tuple[int, int],
    blocks: Iterable[tuple[np.ndarray | None, np.ndarray]],
    keyed: bool,
    removed: np.ndarray | None = None,
) -> None:
    """Writes a table's `TableRows` as a safetensors file, from blocks of (keys, weights).

    It holds one block in memory at a time, which the safetensors library cannot do. Keys must ascend, so that the file
    does not depend on the sharding.
    """
    (rows, dim) = shape
    dtype = writer.manifest["dtype"]
    tables = writer.manifest.setdefault("tables", {})
    tables[name] = f"table-{len(tables)}.safetensors"
    no_keys = np.zeros(0, np.int64) if keyed else None
    # These arrays have the right types and widths, but no rows yet. Only `removed` is complete.
    initial = TableRows(stored_rows(np.zeros((0, dim), np.float32), dtype), no_keys, removed).to_arrays()
    header = _safetensors_header(initial, rows)
    write_offsets = {key: entry["data_offsets"][0] for key, entry in header.items()}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # the data must start at a multiple of 8 bytes
    with (writer.folder.path / tables[name]).open("wb") as file:
        data_start = file.write(len(text).to_bytes(8, "little") + text)

        def append(arrays: Mapping[str, np.ndarray]) -> None:
            for key, array in arrays.items():
                file.seek(data_start + write_offsets[key])
                write_offsets[key] += file.write(np.ascontiguousarray(array).data)

        append(initial)
        for keys, weights in blocks:
            append(TableRows(stored_rows(weights[:, :dim], dtype), keys if keyed else None).to_arrays())
    if any(write_offsets[key] != entry["data_offsets"][1] for key, entry in header.items()):
        raise RuntimeError(f"The blocks of table {name!r} do not add up to its {rows:,} rows.")
    writer.folder.add(tables[name])


def _safetensors_header(arrays: Mapping[str, np.ndarray], rows: int) -> dict[str, Any]:
    """Returns the header of a file that holds these arrays, once each but `removed` has grown to `rows` rows."""
    header = {}
    start = 0
    # With the widest type first, every array starts at a multiple of its item size.
    for key, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize):
        shape = [len(array) if key == "removed" else rows, *array.shape[1:]]
        stop = start + array.itemsize * int(np.prod(shape))
        header[key] = {"dtype": _SAFETENSORS_TYPES[array.dtype.name], "shape": shape, "data_offsets": [start, stop]}
        start = stop
    return header
