"""Figures, values and tables as plain text."""

import textwrap
from collections.abc import Collection, Sequence
from typing import Any

from rich.cells import cell_len

from jagline.trainer.runtime.console import printable


def one_line(text: str) -> str:
    """Escapes a name or value from the data, so that it can neither steer a terminal nor pose as a line of ours."""
    return printable(text).replace("\n", "\\n")


def spelled(value: Any, longest: int = 40) -> str:
    """Returns a value as text of at most `longest` characters."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    text = f"{value:.6g}" if isinstance(value, float) and abs(value) < 1e6 else str(value)
    return text if len(text) <= longest else text[: longest - 3] + "..."


def size(count: float) -> str:
    """Returns a number of bytes in its largest decimal unit, such as `1.5 GB`."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:,.1f} {unit}"
    return f"{count:.0f} B"


def percent(share: float | None) -> str:
    """Returns a share as a percentage, which is never rounded to 0% or 100%."""
    if share is None:
        return "-"
    if share in (0, 1):
        return f"{share:.0%}"
    if share < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def figure(value: float | None, form: str = ".4f") -> str:
    """Returns a number in the format `form`, or a dash for None."""
    return "-" if value is None else format(value, form)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """Returns the rows as aligned columns. The columns whose indices are in `right` are flush right."""
    cells = [[one_line(cell) for cell in row] for row in [header, *rows]]
    widths = [min(max(map(cell_len, column)), 60) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        space = " " * (widths[column] - cell_len(cell))
        return space + cell if column in right else cell + space

    return "\n".join("  ".join(padded(column, cell) for column, cell in enumerate(row)).rstrip() for row in cells)


def bullets(lines: Sequence[str]) -> str:
    """Returns the lines as a wrapped, bulleted list."""
    return "\n".join(
        textwrap.fill(one_line(line), 118, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)
        for line in lines
    )
