"""Request bodies to columns, within the server's limits."""

import re
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from flatbuffers.table import Table

from jagline.batches.encode.arrays import BadValueError, is_list, is_text
from jagline.batches.sources.limits import MAX_COLUMNS
from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.contract import folded
from jagline.trainer.bundles.columns import Columns
from jagline.trainer.bundles.rows import check_rows, column_values, key_names
from jagline.trainer.serving.http.limits import Limits
from jagline.trainer.serving.scoring.predictor import Predictor

ARROW = "application/vnd.apache.arrow.stream"
# Dictionaries, and a context repeated for each candidate, make a request grow. This is the most, in body limits.
_GROWTH = 8
# The slots of Message.header, DictionaryBatch.data and RecordBatch.compression in Arrow's Message.fbs.
_HEADER, _DICTIONARY_DATA, _COMPRESSION = 8, 6, 10
_SCANNED_BYTES = 1 << 20  # a larger body is measured before it is parsed, this much at a time
_BYTES_PER_CONTAINER = 16  # of the body limit. An empty list is 3 bytes in JSON, and 64 in Python
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'{}[],"'))


class Refusal(UserError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Ranking:
    columns: Columns
    top_k: int
    task: int
    context: set[str]  # the columns that came from the context


def read_json(body: bytes, predictor: Predictor, limits: Limits) -> Columns:
    rows = _rows(_document(body, ("rows",), limits), "rows", limits)
    return predictor.reader.from_dicts(rows) if rows else _no_rows(predictor)


def read_ranking(body: bytes, predictor: Predictor, limits: Limits) -> Ranking:
    document = _document(body, ("context", "candidates", "top_k", "task"), limits)
    candidates, context = _rows(document, "candidates", limits), document.get("context", {})
    top_k, task = _top_k(document), document.get("task", predictor.tasks[0])
    if not isinstance(context, dict):
        raise UserError('"context" must be an object of the columns that all candidates share.')
    if task not in (choices := predictor.dense.tasks.rankings()):
        raise UserError(f"The model cannot rank by the task {task!r:.60}. {suggestion(str(task)[:200], choices)}")
    ranking = Ranking(_no_rows(predictor), top_k or len(candidates), list(choices).index(task), set())
    if not candidates:
        return ranking
    check_rows(candidates)
    first, size = np.zeros(len(candidates), np.int64), 0
    reader, own_keys = predictor.reader, {*map(folded, key_names(candidates))}
    for column in reader.all_columns:
        parts = folded(column.name).split(".")
        named = any(".".join(parts[: count + 1]) in own_keys for count in range(len(parts)))
        own = column_values(candidates, column.name, reader.all_columns) if named else None
        try:
            shared = column_values([context], column.name, reader.all_columns)
            array = None if shared is None else reader.array(shared, column)
        except BadValueError as error:
            raise BadValueError(f"in the context, {error.problem}", None, error.column) from None
        if own is not None and array is not None:
            raise UserError(f"Column {column.name!r} is both in the context and in the candidates. Give it once.")
        if own is not None:
            ranking.columns[column.name] = reader.array(own, column)
        elif array is not None:
            _check_growth(size := size + array.nbytes * len(candidates), limits)
            ranking.columns[column.name] = array.take(first)
            ranking.context.add(column.name)
        elif column not in reader.optional:
            ranking.columns[column.name] = reader.absent(column, len(candidates), key_names([context, *candidates]))
    return ranking


def read_history(body: bytes, _: Predictor, limits: Limits) -> dict[str, Any]:
    """The arguments of `Recommender.recommend`."""
    document = _document(body, ("history", "top_k", "user", "keep_seen", "allowed"), limits)
    arguments = {key: value for key, value in document.items() if value is not None} | {"top_k": _top_k(document) or 10}
    for key in ["history", *["allowed"] * ("allowed" in arguments)]:
        if not isinstance(items := arguments.get(key), list) or any(isinstance(item, list | dict) for item in items):
            raise UserError(f'"{key}" must be a list of items{", the oldest first" * (key == "history")}.')
        _check_rows(len(items), limits)
    _check_rows(arguments["top_k"], limits)
    if not isinstance(arguments.get("user", {}), dict):
        raise UserError('"user" must be an object of the user\'s features.')
    if not isinstance(arguments.get("keep_seen", False), bool):
        raise UserError('"keep_seen" must be true or false.')
    return arguments


def read_arrow(body: bytes, predictor: Predictor, limits: Limits) -> Columns:
    options = pa.ipc.IpcReadOptions(use_threads=False, ensure_alignment=pa.ipc.Alignment.DataTypeSpecific)
    try:
        if any(map(_is_compressed, pa.ipc.MessageReader.open_stream(body))):
            raise Refusal(415, "The Arrow stream is compressed, so its size is unknown. Send it uncompressed.")
        table = pa.ipc.open_stream(body, options=options).read_all()
        _check_rows(table.num_rows, limits)
        table.validate(full=True)
        _check_growth(sum(_decoded_bytes(chunk) for column in table.columns for chunk in column.chunks), limits)
        return predictor.read(table)
    except UserError:
        raise
    except (pa.ArrowException, OSError, ValueError, MemoryError, struct.error) as error:
        raise Refusal(400, f"The body is not a valid Arrow IPC stream: {error!s:.200}") from None


def _document(body: bytes, keys: tuple[str, ...], limits: Limits) -> dict[str, Any]:
    if len(body) > _SCANNED_BYTES:
        _check_outline(body, limits)
    try:
        document = orjson.loads(body.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise Refusal(400, f"The body is not JSON in UTF-8: {error}. For a missing number, write null.") from None
    if not isinstance(document, dict):
        raise UserError(f"The body must be a JSON object with {', '.join(map(repr, keys))}.")
    for key in document.keys() - keys:
        raise UserError(f"The body has the unknown key {key!r:.60}. {suggestion(key[:200], keys)}")
    return document


def _check_outline(body: bytes, limits: Limits) -> None:
    """Counts the rows and the containers of JSON by its punctuation, and stops at the first excess."""
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    quoted, depth, commas, containers = False, 0, 0, 0
    for start in range(0, len(body), _SCANNED_BYTES):
        marks = np.frombuffer(body[start : start + _SCANNED_BYTES].translate(None, _NOT_PUNCTUATION), np.uint8)
        inside = np.logical_xor.accumulate(np.append(quoted, marks == ord('"')))
        marks, quoted = marks[~inside[1:]], inside[-1]
        opens, closes = ((marks == a) | (marks == b) for a, b in (b"[{", b"]}"))
        depths = np.cumsum(np.append(depth, opens.astype(np.int8) - closes))
        commas += int(np.count_nonzero((marks == ord(",")) & (depths[1:] == 2)))
        depth, containers = depths[-1], containers + int(np.count_nonzero(opens))
        if commas >= limits.rows + MAX_COLUMNS:  # those of a context count too, so the exact check comes later
            raise Refusal(413, f"The request has more than the limit of {limits.rows:,} rows (--max-rows). Split it.")
        if containers > limits.body_bytes // _BYTES_PER_CONTAINER:
            raise Refusal(413, "The request has too many lists and objects for --max-body. Split it.")


def _top_k(document: dict[str, Any]) -> int | None:
    if (top_k := document.get("top_k")) is not None and not re.fullmatch(r"[1-9][0-9]{0,17}(\.0)?", str(top_k)):
        raise UserError(f'"top_k" must be a whole number from 1 up, not {top_k!r:.60}.')
    return top_k and int(float(top_k))


def _rows(document: dict[str, Any], key: str, limits: Limits) -> list[Any]:
    if not isinstance(rows := document.get(key), list):
        raise UserError(f'"{key}" must be a list of objects, each with the columns of one row.')
    _check_rows(len(rows), limits)
    return rows


def _no_rows(predictor: Predictor) -> Columns:
    return dict.fromkeys((column.name for column in predictor.columns), pa.nulls(0))


def _check_rows(rows: int, limits: Limits) -> None:
    if rows > limits.rows:
        raise Refusal(413, f"The request has {rows:,} rows and the limit is {limits.rows:,} (--max-rows). Split it.")


def _check_growth(size: int, limits: Limits) -> None:
    if size > _GROWTH * limits.body_bytes:
        raise Refusal(413, f"The request expands to more than {_GROWTH} times --max-body. Split it.")


def _decoded_bytes(array: pa.Array) -> int:
    """About what the array takes once each value is spelt out."""
    kind, size = array.type, 8 * len(array)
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
