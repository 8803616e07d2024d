"""The contents of a batch, and their form on the wire: one Arrow list column per feature, with JSON in the schema."""

import base64
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jagline.batches.stream.wire import read_batch, write_batch
from jagline.configs.common.errors import UserError

FORMAT = 1
ARRAY_TYPES = (np.bool_, np.int8, np.int16, np.int32, np.int64, np.uint8, np.float32, np.float64)
_KEY = b"jagline.persia"


class Ids(NamedTuple):
    name: str
    values: np.ndarray  # the uint64 IDs of one sample after another
    lengths: np.ndarray


class Array(NamedTuple):
    name: str
    values: np.ndarray


@dataclass(frozen=True)
class Contents:
    ids: list[Ids]
    arrays: list[Array]
    labels: list[Array]
    requires_grad: bool
    meta: bytes | None

    def to_arrow(self) -> pa.RecordBatch:
        arrays = [*self.arrays, *self.labels]
        columns = [_column(ids.values, ids.lengths) for ids in self.ids]
        columns += [_column(values.ravel(), np.full(len(values), values[0].size)) for _, values in arrays]
        description = {
            "format": FORMAT,
            "arrays": [array.values.shape[1:] for array in self.arrays],
            "labels": [label.values.shape[1:] for label in self.labels],
            "requires_grad": self.requires_grad,
            "meta": None if self.meta is None else base64.b64encode(self.meta).decode(),
        }
        names = [ids.name for ids in self.ids] + [array.name for array in arrays]
        return pa.RecordBatch.from_arrays(columns, names, metadata={_KEY: json.dumps(description)})

    def to_bytes(self) -> bytes:
        return bytes(write_batch(self.to_arrow()).to_pybytes())

    @staticmethod
    def from_bytes(data: bytes) -> "Contents":
        return Contents.from_arrow(read_batch(pa.py_buffer(data)))

    @staticmethod
    def from_arrow(batch: pa.RecordBatch) -> "Contents":
        try:
            description = json.loads(batch.schema.metadata[_KEY])
            if description["format"] != FORMAT:
                raise ValueError(f"its format is {description['format']!r:.20}, not {FORMAT}")
            return _decode(batch, description)
        except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise UserError(
                f"The data is not a PersiaBatch ({error}). Send one with DataCtx.send_data or PersiaBatch.to_bytes, "
                "from the same release of jagline."
            ) from None


def _column(values: np.ndarray, lengths: np.ndarray) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]), pa.array(values))


def _decode(batch: pa.RecordBatch, description: dict[str, Any]) -> Contents:
    shapes = description["arrays"] + description["labels"]
    names = batch.schema.names
    first_array = len(names) - len(shapes)
    if first_array < 1 or not batch.num_rows:
        raise ValueError("it has no ID feature, or no samples")
    ids = [Ids(names[index], *_values(batch, index, (np.uint64,))) for index in range(first_array)]
    arrays = []
    for index, shape in enumerate(shapes, first_array):
        values, lengths = _values(batch, index, ARRAY_TYPES)
        if (lengths != lengths[0]).any():
            raise ValueError(f"the samples of {names[index]!r} differ in size")
        arrays.append(Array(names[index], values.reshape(batch.num_rows, *shape)))
    first_label = len(description["arrays"])
    meta = description["meta"]
    return Contents(
        ids,
        arrays[:first_label],
        arrays[first_label:],
        bool(description["requires_grad"]),
        None if meta is None else base64.b64decode(meta, validate=True),
    )


def _values(batch: pa.RecordBatch, index: int, kinds: tuple[type, ...]) -> tuple[np.ndarray, np.ndarray]:
    column = batch.column(index)
    name = batch.schema.names[index]
    if not pa.types.is_large_list(column.type) or column.type.value_type not in map(pa.from_numpy_dtype, kinds):
        raise ValueError(f"{name!r} has the type {column.type}")
    values = column.flatten()
    if column.null_count or values.null_count:
        raise ValueError(f"{name!r} has nulls")
    return values.to_numpy(zero_copy_only=False), np.diff(column.offsets.to_numpy())
