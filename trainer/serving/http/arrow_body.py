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


def read_arrow(body: bytes, model: RowModel, limits: Limits) -> Columns:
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
    """About what the array takes once each value is spelt out."""
    kind = array.type
    size = 8 * len(array)
    if isinstance(kind, pa.BaseExtensionType):
        return _decoded_bytes(array.storage)
    if is_list(kind) or pa.types.is_map(kind) or pa.types.is_fixed_size_list(kind):
        return size + _decoded_bytes(array.values)
    if pa.types.is_struct(kind):
        return size + sum(_decoded_bytes(array.field(place)) for place in range(kind.num_fields))
    if kind.num_fields or (pa.types.is_dictionary(kind) and kind.value_type.num_fields):
        raise Refusal(415, f"The server does not take the Arrow type {kind!s:.200}. Cast it to a plain one.")
    if pa.types.is_dictionary(kind):
        lengths = (
            pa.array(_value_bytes(array.dictionary)).take(array.indices) if len(array.dictionary) < 2**24 else None
        )
        return 2**62 if lengths is None else size + _decoded_bytes(array.dictionary) + (pc.sum(lengths).as_py() or 0)
    is_view = pa.types.is_string_view(kind) or pa.types.is_binary_view(kind)
    return size + (int(_value_bytes(array).sum()) if is_view else array.nbytes)


def _value_bytes(array: pa.Array) -> np.ndarray:
    if is_text(array.type):
        return np.asarray(pc.binary_length(array).fill_null(0))
    if len(array) and (pa.types.is_string_view(array.type) or pa.types.is_binary_view(array.type)):
        return np.frombuffer(array.buffers()[1], np.uint32, 4 * len(array), 16 * array.offset)[::4]
    return np.full(len(array), array.nbytes // max(len(array), 1))


def _is_compressed(message: pa.ipc.Message) -> bool:
    """pyarrow does not tell before it decompresses, so this asks the message's header."""
    if message.type == "schema":
        return False
    header = message.metadata.to_pybytes()
    table = Table(header, Table(header, 0).Indirect(0))
    for field in [_HEADER, *[_DICTIONARY_DATA] * (message.type == "dictionary")]:
        table = Table(header, table.Indirect(table.Pos + table.Offset(field)))
    return bool(table.Offset(_COMPRESSION))
