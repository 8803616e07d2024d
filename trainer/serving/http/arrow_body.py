"""Reads a request's Arrow IPC stream, within the server's limits."""

import struct

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from flatbuffers.table import Table

from jagline.batches.encode.arrays import is_list, is_text
from jagline.configs.common.errors import UserError
from jagline.trainer.bundles.columns import Columns
from jagline.trainer.bundles.row_model import RowModel
from jagline.trainer.serving.http.limits import Limits, Refusal

ARROW = "application/vnd.apache.arrow.stream"
# The slots of Message.header, DictionaryBatch.data and RecordBatch.compression in Arrow's Message.fbs.
_HEADER = 8
_DICTIONARY_DATA = 6
_COMPRESSION = 10
_MAX_DICTIONARY_VALUES = 2**24  # measuring a larger dictionary would itself take too much memory
_OVER_ANY_LIMIT = 2**62


def read_arrow(body: bytes, model: RowModel, limits: Limits) -> Columns:
    """Returns the model's columns from an Arrow IPC stream. Refuses one that is invalid, compressed or too large."""
    options = pa.ipc.IpcReadOptions(use_threads=False, ensure_alignment=pa.ipc.Alignment.DataTypeSpecific)
    try:
        if any(map(_is_compressed, pa.ipc.MessageReader.open_stream(body))):
            raise Refusal(415, "The Arrow stream is compressed, so its size is unknown. Send it uncompressed.")
        table = pa.ipc.open_stream(body, options=options).read_all()
        limits.check_rows(table.num_rows)
        table.validate(full=True)
        limits.check_growth(sum(_decoded_bytes(chunk) for column in table.columns for chunk in column.chunks))
        return model.read(table)
    except UserError:
        raise
    except (pa.ArrowException, OSError, ValueError, MemoryError, struct.error) as error:
        raise Refusal(400, f"The body is not a valid Arrow IPC stream: {error!s:.200}") from None


def _decoded_bytes(array: pa.Array) -> int:
    """Estimates the array's size once its dictionaries and views are expanded to plain values."""
    kind = array.type
    size = 8 * len(array)
    if isinstance(kind, pa.BaseExtensionType):
        return _decoded_bytes(array.storage)
    if is_list(kind) or pa.types.is_map(kind) or pa.types.is_fixed_size_list(kind):
        return size + _decoded_bytes(array.values)
    if pa.types.is_struct(kind):
        return size + sum(_decoded_bytes(array.field(index)) for index in range(kind.num_fields))
    if kind.num_fields or (pa.types.is_dictionary(kind) and kind.value_type.num_fields):
        raise Refusal(415, f"The server does not take the Arrow type {kind!s:.200}. Cast it to a plain one.")
    if pa.types.is_dictionary(kind):
        if len(array.dictionary) >= _MAX_DICTIONARY_VALUES:
            return _OVER_ANY_LIMIT
        lengths = pa.array(_value_bytes(array.dictionary)).take(array.indices)
        return size + _decoded_bytes(array.dictionary) + (pc.sum(lengths).as_py() or 0)
    is_view = pa.types.is_string_view(kind) or pa.types.is_binary_view(kind)
    return size + (int(_value_bytes(array).sum()) if is_view else array.nbytes)


def _value_bytes(array: pa.Array) -> np.ndarray:
    """Returns the size of each of the array's values."""
    if is_text(array.type):
        return np.asarray(pc.binary_length(array).fill_null(0))
    if len(array) and (pa.types.is_string_view(array.type) or pa.types.is_binary_view(array.type)):
        # A view has 16 bytes, of which the first four hold the value's length.
        return np.frombuffer(array.buffers()[1], np.uint32, 4 * len(array), 16 * array.offset)[::4]
    return np.full(len(array), array.nbytes // max(len(array), 1))


def _is_compressed(message: pa.ipc.Message) -> bool:
    """Reads from the message's header whether it is compressed. pyarrow would decompress it without saying so."""
    if message.type == "schema":
        return False
    header = message.metadata.to_pybytes()
    table = Table(header, Table(header, 0).Indirect(0))
    path_to_batch = [_HEADER, _DICTIONARY_DATA] if message.type == "dictionary" else [_HEADER]
    for field in path_to_batch:
        table = Table(header, table.Indirect(table.Pos + table.Offset(field)))
    return bool(table.Offset(_COMPRESSION))
