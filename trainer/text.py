"""Figures, values and tables as plain text."""

import textwrap
from collections.abc import Collection, Sequence
from typing import Any

from rich.cells import cell_len

from jagline.trainer.runtime.console import printable


def one_line(text: str) -> str:
    """A name or value from the data, which can then neither steer a terminal nor pose as a line of ours."""
    return printable(text).replace("\n", "\\n")


def spelled(value: Any, longest: int = 40) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    text = f"{value:.6g}" if isinstance(value, float) and abs(value) < 1e6 else str(value)
    return text if len(text) <= longest else text[: longest - 3] + "..."


def size(count: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:,.1f} {unit}"
    return f"{count:.0f} B"


def percent(share: float | None) -> str:
    """Never rounded to none or to all."""
    if share is None:
        return "-"
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def figure(value: float | None, form: str = ".4f") -> str:
    return "-" if value is None else format(value, form)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """Aligned columns; those at the places `right` are flush right."""
    cells = [[one_line(cell) for cell in row] for row in [header, *rows]]
    widths = [min(max(map(cell_len, column)), 60) for column in zip(*cells, strict=True)]

    def padded(place: int, cell: str) -> str:
        space = " " * (widths[place] - cell_len(cell))
        return space + cell if place in right else cell + space

    return "\n".join("  ".join(padded(*pair) for pair in enumerate(row)).rstrip() for row in cells)


def bullets(lines: Sequence[str]) -> str:
    return "\n".join(
        textwrap.fill(one_line(line), 118, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)
        for line in lines
    )
