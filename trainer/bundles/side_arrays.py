"""Converts a side table to and from flat arrays, which safetensors can hold."""

from typing import Any

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import is_list, is_text, offsets_of
from jagline.batches.side.table import SideTable
from jagline.batches.sources.plain import one_array


def flatten_side_table(side: SideTable, columns: list[str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns a description for the manifest, and the arrays of the key and of these columns."""
    table = side.to_arrow(columns)
    arrays = {}
    fields = []
    for number, name in enumerate(table.column_names):
        array = one_array(table[name])
        if listed := is_list(array.type):
            arrays[f"{number}/has_list"] = _present(array)
            arrays[f"{number}/list_offsets"] = offsets_of(array.value_lengths().fill_null(0).to_numpy())
            array = array.flatten()
        fields.append({"name": name, "type": str(array.type), "list": listed})
        arrays[f"{number}/present"] = _present(array)
        if is_text(array.type):
            text = array.cast(pa.large_binary()).fill_null(b"")
            _, offset_buffer, data = text.buffers()
            offsets = np.frombuffer(offset_buffer, np.int64, len(text) + 1, 8 * text.offset)
            arrays[f"{number}/text_offsets"] = offsets - offsets[0]
            arrays[f"{number}/values"] = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
        else:
            array = array.cast(pa.int64()) if pa.types.is_timestamp(array.type) else array
            arrays[f"{number}/values"] = array.fill_null(pa.scalar(0).cast(array.type)).to_numpy(zero_copy_only=False)
    return {"key": side.key, "on": side.on, "prefix": side.prefix, "columns": fields}, arrays


def restore_side_table(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> SideTable:
    """Rebuilds a side table from what `flatten_side_table` returned."""
    columns = {}
    for number, field in enumerate(description["columns"]):
        values = arrays[f"{number}/values"]
        present = arrays[f"{number}/present"]
        if (offsets := arrays.get(f"{number}/text_offsets")) is None:
            array = pa.array(values, mask=~present)
        else:
            buffers = [np.packbits(present, bitorder="little"), offsets, values]
            array = pa.Array.from_buffers(pa.large_binary(), len(present), list(map(pa.py_buffer, buffers)))
            array.validate(full=True)
        stored_type = pa.type_for_alias(field["type"])
        # Arrow's plain string type has 32-bit offsets, so 2 GiB of text must stay in the large type.
        if not (is_text(stored_type) and array.nbytes >= 2**31):
            array = array.cast(stored_type)

        if field["list"]:
            offsets = arrays[f"{number}/list_offsets"]
            absent = pa.array(~arrays[f"{number}/has_list"])
            array = pa.LargeListArray.from_arrays(offsets, array, mask=absent)
            array.validate(full=True)
        columns[field["name"]] = array
    name = f"the side table on {description['on']!r}"
    return SideTable(pa.table(columns), description["key"], description["on"], description["prefix"], name)


def _present(array: pa.Array) -> np.ndarray:
    return np.asarray(array.is_valid().to_numpy(zero_copy_only=False))
