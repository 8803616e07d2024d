"""JSON Lines as cells of text, so that types are decided as for CSV and long integers are never rounded."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from jagline.batches.sources.files import brief
from jagline.batches.sources.limits import MAX_NESTING, check_columns
from jagline.configs.common.errors import UserError

_START = re.compile(rb'\s*+(\[\s*+)?\{\s*+("[^"\n]*+"\s*+:|\})')
_BATCH_CELLS = 4_000_000


class _Number(str):
    """A number as it was written."""


_DECODER = json.JSONDecoder(parse_int=_Number, parse_float=_Number, parse_constant=_Number)


def is_json(start: bytes) -> bool:
    return _START.match(start) is not None


def json_cells(blocks: Iterable[bytes], name: str) -> Iterator[dict[str, pa.DictionaryArray]]:
    """Batches of columns. A key that no row of a batch has is absent from it."""
    line = 0
    for block in blocks:
        rows: list[dict[str, str]] = []
        keys: dict[str, str] = {}
        for text in block.decode().split("\n")[:-1]:
            line += 1
            if text.strip():
                rows.append(_row(text, f"Line {line} of {name}"))
                keys |= rows[-1]
                check_columns(len(keys), name)
            if len(rows) * len(keys) > _BATCH_CELLS:
                yield _columns(rows, keys, name)
                rows, keys = [], {}
        if rows:
            yield _columns(rows, keys, name)


def _columns(rows: list[dict[str, str]], keys: Iterable[str], name: str) -> dict[str, pa.DictionaryArray]:
    try:
        "".join(keys).encode()
        return {
            key: pa.array([row.get(key, "") for row in rows], pa.string()).dictionary_encode() for key in keys or [""]
        }
    except UnicodeError:
        raise UserError(f"{name} has a \\u escape that is half of a character. Write the file again.") from None


def _row(text: str, where: str) -> dict[str, str]:
    too_deep = UserError(f"{where} is nested more than {MAX_NESTING} levels deep, which is the limit. Flatten it.")
    try:
        row = _DECODER.decode(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise UserError(f"{where} is not a JSON object: {brief(error)}. Write one object per line.") from None
    if not isinstance(row, dict):
        raise UserError(f"{where} is not a JSON object. Write one object per line (JSON Lines).")
    cells: dict[str, str] = {}

    def add(key: str, value: Any, depth: int) -> None:
        if depth > MAX_NESTING:
            raise too_deep
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            items = [item if isinstance(item, dict) else {} for item in value]
            value = {member: [item.get(member) for item in items] for member in {k: 0 for i in items for k in i}}
        if isinstance(value, dict):
            for member, inner in value.items():
                add(f"{key}.{member}", inner, depth + 1)
        elif isinstance(value, list):
            cells[key] = f"[{','.join(map(_item, value))}]"
        else:
            cells[key] = "" if value is None else str(value)

    for key, value in row.items():
        add(key, value, 0)
    return cells


def _item(value: Any) -> str:
    return value if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)
