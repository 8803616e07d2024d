"""Tells the row of totals that ends a spreadsheet's table from a record."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.sources.cells import MARKS

_LABEL = re.compile(
    r"(?i)((grand |overall )?totals?|sum|summe|gesamt|gesamtsumme|totale|totaal|合計|合计|总计|итого)\s*:?"
)
_FEWEST_ROWS = 3  # with fewer, a sum, a count or an empty cell may well be chance


@dataclass
class _Summary:
    """Of one column's cells above the last row."""

    rows: int = 0
    empty: int = 0
    numeric: int = 0  # cells that start as a number or a date does
    repeats: int = 0  # of the last row's cell
    addends: int = 0
    adds_up: bool = False


def is_total(cells: Sequence[str], above: Callable[[int], Iterable[pa.DictionaryArray]]) -> bool:
    """Whether the last row, `cells`, is a word such as `Total` and numbers, and shows that it is no record.

    `above` gives the other rows of a column, by its index. A shop or a user may well be called Total.
    """
    cells = [cell.strip() for cell in cells]
    filled = [index for index, cell in enumerate(cells) if cell]
    if len(cells) < 2 or not filled or not _LABEL.fullmatch(cells[filled[0]]):
        return False
    if not all(re.search(r"\d", cells[index]) for index in filled[1:]):
        return False
    columns = [_summary(cell, above(index)) for index, cell in enumerate(cells)]
    label = columns[filled[0]]
    if label.repeats or label.rows < 2:
        return False
    if label.numeric == label.rows - label.empty > 0:
        return True
    gaps = sum(not cell and not column.empty for cell, column in zip(cells, columns, strict=True))
    addends = [column.addends for column in columns if column.adds_up and column.addends > 1]
    if addends and sum(addends) + gaps >= _FEWEST_ROWS:
        return True
    counts = any(cells[index] == str(label.rows) and not columns[index].repeats for index in filled[1:])
    return label.rows >= _FEWEST_ROWS and (2 * gaps >= len(cells) - 1 or (counts and gaps > 0))


def _summary(cell: str, blocks: Iterable[pa.DictionaryArray]) -> _Summary:
    summary = _Summary()
    sums = dict.fromkeys(MARKS, 0.0)
    for block in blocks:
        values = pc.utf8_trim_whitespace(block.dictionary)
        counts = np.bincount(block.indices.to_numpy(), minlength=len(values))
        summary.rows += len(block)
        summary.empty += _rows(counts, pc.equal(values, ""))
        summary.numeric += _rows(counts, pc.match_substring_regex(values, r"^[-+]?\d"))
        summary.repeats += _rows(counts, pc.equal(values, cell))
        summary.addends += _rows(counts, pc.match_substring_regex(values, "[1-9]"))
        for mark, read in MARKS.items():
            sums[mark] += float(np.nan_to_num(read(values).fill_null(0).to_numpy(), posinf=0, neginf=0) @ counts)
    for mark, read in MARKS.items():
        if total := read(pa.array([cell]))[0].as_py():
            rounding = 0.005 if MARKS[mark].mark in cell else 0
            summary.adds_up |= abs(total - sums[mark]) <= max(rounding, 1e-6 * abs(total))
    return summary


def _rows(counts: np.ndarray, chosen: pa.Array) -> int:
    return int(counts[chosen.to_numpy(zero_copy_only=False)].sum())
