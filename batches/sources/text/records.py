"""Reads formats in which every line names its columns: JSON Lines, libsvm and libffm.

Their values become text cells.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jagline.batches.sources.files import brief
from jagline.batches.sources.limits import MAX_NESTING, check_columns
from jagline.batches.sources.text.delimited import COMMENT_MARKS
from jagline.configs.common.errors import UserError
from jagline.configs.contract import Contract

_COMMENTS = r"(?:\s*+(?:#|//|```).*+)*+\s*+"
_JSON = re.compile(_COMMENTS + r'(\[\s*+)?\{\s*+("[^"\n]*+"\s*+:|\})')
_PYTHON_DICT = re.compile(_COMMENTS + r"(\[\s*+)?\{\s*+u?'[^'\n]*+'\s*+:")
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_PAIR = rf"(?:\d+:)?(?:0|[1-9]\d*):{_NUMBER}"
_SVM_LINE = re.compile(rf"\s*(?:({_NUMBER})(?!\S))?(?:\s*qid:(\d+))?((?:\s*{_PAIR}(?!\S))*+)\s*(?:#.*)?")
# A batch ends once its rows times its columns exceed this, which bounds the memory for sparse records.
_BATCH_CELLS = 64_000_000

Record = dict[str, str]


class _Number(str):
    """A number as it was written, so that a long integer is never rounded."""


_DECODER = json.JSONDecoder(parse_int=_Number, parse_float=_Number, parse_constant=_Number)


class RecordFormat(NamedTuple):
    name: str
    read_line: Callable[[str], Record]


def record_format(start: str, name: str, contract: Contract, delimited: bool) -> RecordFormat | None:
    """Returns the format of a file that begins with `start`, or None if it is delimited text.

    `delimited` says that the config names a separator or columns, which rules out libsvm.
    """
    if _JSON.match(start):
        return RecordFormat("JSON Lines", lambda line: _json_record(line, contract))
    if _PYTHON_DICT.match(start):
        raise UserError(
            f"{name} holds Python dicts in single quotes, which are not JSON. Write one JSON object per line, "
            "as json.dumps(ast.literal_eval(line)) does."
        )
    lines = [line for line in start.split("\n", 200)[:-1] if line.strip() and not line.startswith(COMMENT_MARKS)]
    trained_on_libsvm = any(contract.rule(name) for name in ("features.keys", "field_0.keys", "field_1.keys"))
    trained_on_libsvm = trained_on_libsvm or any(rule.absent == "zero" for rule in contract.columns.values())
    matches = [_SVM_LINE.fullmatch(line) for line in lines[:100]]
    if (
        delimited
        or contract.lists is not None
        or not (matches and all(matches))
        or not (trained_on_libsvm or any(match and match[1] and match[3] for match in matches))
    ):
        return None
    # If all indices are below 1,000, each is a column of numbers. Otherwise they form one weighted list of IDs.
    dense = not contract.rule("features.keys") if trained_on_libsvm else not re.search(r"\s[1-9]\d{3,}:", start)
    return RecordFormat("libsvm or libffm", lambda line: _svm_record(line, dense))


def record_cells(
    blocks: Iterable[str], name: str, form: RecordFormat
) -> Iterator[tuple[int, Iterator[tuple[str, pa.DictionaryArray]]]]:
    """Yields batches, each as its number of rows and its columns. A row that lacks a column is null there."""
    line = 0
    for block in blocks:
        count = 0
        columns: dict[str, tuple[list[int], list[str]]] = {}  # the rows that have each column, and their cells
        lines = block.split("\n")[:-1]
        for number, text in enumerate(lines, 1):
            if text.strip() and not text.lstrip().startswith((*COMMENT_MARKS, "```")):
                try:
                    for key, cell in form.read_line(text).items():
                        rows, cells = columns.get(key) or columns.setdefault(key, ([], []))
                        rows.append(count)
                        cells.append(cell)
                except (ValueError, RecursionError) as error:
                    deep = f"it is nested more than {MAX_NESTING} levels deep, which is the limit"
                    problem = brief(error) if isinstance(error, ValueError) else deep
                    raise UserError(f"Line {line + number} of {name} is not {form.name}: {problem}.") from None
                check_columns(len(columns), name)
                count += 1
            if count and (number == len(lines) or count * len(columns) > _BATCH_CELLS):
                yield count, (_column(key, count, *cells, name) for key, cells in columns.items() if key)
                count = 0
                columns = {}
        line += len(lines)


def _column(key: str, count: int, rows: list[int], cells: list[str], name: str) -> tuple[str, pa.DictionaryArray]:
    try:
        key.encode()
        # If some rows lack the column, a last entry of null stands for them.
        entries = [*cells, None] if len(rows) < count else cells
        coded = pa.array(entries, pa.string()).dictionary_encode("encode")
    except UnicodeError:
        raise UserError(f"{name} has a \\u escape that is half of a character. Write the file again.") from None
    indices = np.full(count, len(coded.dictionary) - 1, np.int32)
    indices[rows] = coded.indices.to_numpy()[: len(rows)]
    return key, pa.DictionaryArray.from_arrays(indices, coded.dictionary, safe=False)


def _json_record(line: str, contract: Contract) -> Record:
    try:
        row = _DECODER.decode(line)
    except ValueError as error:
        raise ValueError(f"{brief(error)}. Write one object per line") from None
    if not isinstance(row, dict):
        raise ValueError("write one object per line")
    cells: Record = {}

    def add(key: str, value: Any, depth: int) -> None:
        if depth > MAX_NESTING:
            raise RecursionError
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            items = [item if isinstance(item, dict) else {} for item in value]
            # A list of objects becomes an object of parallel lists.
            members = dict.fromkeys(member for item in items for member in item)
            value = {member: [item.get(member) for item in items] for member in members}
        if isinstance(value, dict):
            for member, inner in value.items():
                add(f"{key}.{member}", inner, depth + 1)
        elif isinstance(value, list):
            texts = [item if isinstance(item, _Number) else json.dumps(item, ensure_ascii=False) for item in value]
            cells[key] = f"[{','.join(texts)}]"
        elif isinstance(value, _Number) and value[-4:-3] == "." and (rule := contract.rule(key)):
            # With a decimal comma, 1.125 would be read as 1125, but 1.1250 is not.
            cells[key] = value + "0" if rule.decimal == "comma" and value[-3:].isdigit() else str(value)
        else:
            cells[key] = "" if value is None else str(value)

    for key, value in row.items():
        add(key, value, 0)
    return cells


def _svm_record(line: str, dense: bool) -> Record:
    if not (match := _SVM_LINE.fullmatch(line)):
        raise ValueError(f"{line[:60]!r} should be a label, then index:value or field:index:value for each feature")
    cells = {key: cell for key, cell in (("label", match[1]), ("qid", match[2])) if cell}
    lists: dict[str, list[str]] = {}
    for *field, index, value in (pair.split(":") for pair in match[3].split()):
        if dense and not field:
            cells[f"feature_{index}"] = value
        else:
            name = f"field_{field[0]}" if field else "features"
            lists.setdefault(f"{name}.keys", []).append(index)
            lists.setdefault(f"{name}.values", []).append(value)
    return cells | {key: f"[{','.join(items)}]" for key, items in lists.items()}
