"""`data.text`: what the CSV and TSV reader cannot or should not guess."""

import codecs
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from jagline.configs.section import Flag, Name, Names, Section

_SEPARATOR_WORDS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}


def _separator(value: str) -> str:
    value = _SEPARATOR_WORDS.get(value.lower(), value)
    if not 1 <= len(value) <= 4 or any(char in '"\r\n\0' or char.isalnum() for char in value):
        raise ValueError(f"write a punctuation mark, or one of {', '.join(_SEPARATOR_WORDS)}")
    return value


def _encoding(value: str) -> str:
    try:
        "a".encode(value)
        codecs.getincrementaldecoder(value)
    except (LookupError, ValueError):
        raise ValueError("name a text encoding such as utf-8, cp1252 or shift_jis") from None
    return value


def _spellings(value: Any) -> Any:
    if value is None:
        return None
    values = value if isinstance(value, list | tuple) else [value]
    return ["null" if item is None else str(item) if type(item) in (int, float) else item for item in values]


Separator = Annotated[str, AfterValidator(_separator)]


class TextConfig(Section):
    separator: Separator | None = Field(
        None, description="What stands between cells, such as `;` or `tab`. Detected when unset."
    )
    header: Flag | None = Field(None, description="Whether a line of column names comes first. Detected when unset.")
    columns: Names = Field([], description="Column names, for a file without a header.")
    skip_lines: int | None = Field(None, ge=0, description="Lines above the header or first row. Detected when unset.")
    encoding: Annotated[str, AfterValidator(_encoding)] | None = Field(
        None, description="The text encoding. When unset: UTF-8, UTF-16 or UTF-32, or else Windows-1252."
    )
    quoting: Literal["double", "backslash", "none"] | None = Field(
        None,
        description="How a quote is written inside a quoted cell; `none` if quotes are ordinary characters. "
        "Detected when unset.",
    )
    nulls: Annotated[list[str] | None, BeforeValidator(_spellings)] = Field(
        None, description="The spellings of a missing value, besides an empty cell. The usual ones when unset."
    )
    decimal: Literal["point", "comma"] | None = Field(None, description="The decimal mark. Detected when unset.")
    day_first: Flag | None = Field(
        None, description="Whether 01/02/2024 is the first of February. Read from the other dates when unset."
    )
    lists: dict[Name, Separator] = Field(
        {}, description="Columns or patterns whose cells are lists, each with what stands between the items."
    )
    strings: Names = Field([], description="Columns or patterns whose cells are text, whatever they look like.")
