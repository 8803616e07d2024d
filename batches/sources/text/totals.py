"""Recognises the row of totals that ends a spreadsheet's table."""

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
_FEWEST_ROWS = 3  # With fewer rows, a matching sum, a matching count or an empty cell may well be chance.


@dataclass
class _Summary:
    """Counts the cells of one column that are above the last row."""

    rows: int = 0
    empty: int = 0
    numeric: int = 0  # cells that start like a number or a date
    repeats: int = 0  # cells that equal the last row's cell
    # cells with a digit other than 0
    addends: int = 0
    # whether the last row's cell is the sum of the others
    adds_up: bool = False


def is_total(cells: Sequence[str], above: Callable[[int], Iterable[pa.DictionaryArray]]) -> bool:
    """Returns whether the last row, `cells`, holds totals. `above` returns a column's other rows, by its index.

    The row must be a word such as `Total` followed by numbers. A shop or a user may be called Total too, so something
    else must show that it is no record, such as sums that match.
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
    unusual_gaps = sum(not cell and not column.empty for cell, column in zip(cells, columns, strict=True))
    addends = [column.addends for column in columns if column.adds_up and column.addends > 1]
    if addends and sum(addends) + unusual_gaps >= _FEWEST_ROWS:
        return True
    has_row_count = any(cells[index] == str(label.rows) and not columns[index].repeats for index in filled[1:])
    return label.rows >= _FEWEST_ROWS and (2 * unusual_gaps >= len(cells) - 1 or (has_row_count and unusual_gaps > 0))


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
