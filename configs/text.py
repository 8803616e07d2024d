"""The section `data.text`: what the reader of CSV and TSV files cannot or should not guess."""

import codecs
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from jagline.configs.section import Flag, Name, Names, Section, as_list

_SEPARATOR_WORDS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}


def _separator(value: str) -> str:
    value = _SEPARATOR_WORDS.get(value.lower(), value)
    if not 1 <= len(value) <= 4 or any(char in '"\r\n\0' or char.isalnum() for char in value):
        raise ValueError(f"write a punctuation mark, or one of {', '.join(_SEPARATOR_WORDS)}")
    return value


def _encoding(value: str) -> str:
    try:
        # This refuses codecs such as base64, which exist but do not encode text.
        "a".encode(value)
        codecs.getincrementaldecoder(value)
    except (LookupError, ValueError):
        raise ValueError("name a text encoding such as utf-8, cp1252 or shift_jis") from None
    return value


def _spellings(value: Any) -> Any:
    """Returns the spellings of a missing value as texts, even those that YAML has read as null or as numbers."""
    if value is None:
        return None
    return [_spelling(item) for item in as_list(value)]


def _spelling(item: Any) -> Any:
    if item is None:
        return "null"
    return str(item) if type(item) in (int, float) else item


Separator = Annotated[str, AfterValidator(_separator)]


class TextConfig(Section):
    separator: Separator | None = Field(
        None, description="The text that separates cells, such as `;` or `tab`. When unset, it is detected."
    )
    header: Flag | None = Field(
        None, description="Whether the file starts with a line of column names. When unset, that is detected."
    )
    columns: Names = Field([], description="The column names of a file that has no header.")
    skip_lines: int | None = Field(
        None, ge=0, description="How many lines come before the header or the first row. When unset, that is detected."
    )
    encoding: Annotated[str, AfterValidator(_encoding)] | None = Field(
        None,
        description="The file's text encoding. When unset it is UTF-8, UTF-16 or UTF-32 if the file is valid in it, "
        "and otherwise Windows-1252.",
    )
    quoting: Literal["double", "backslash", "none"] | None = Field(
        None,
        description="How a quote is written inside a quoted cell, or `none` if quotes are ordinary characters. When "
        "unset, it is detected.",
    )
    nulls: Annotated[list[str] | None, BeforeValidator(_spellings)] = Field(
        None,
        description="The spellings of a missing value, besides an empty cell. When unset, the usual ones such as `NA` "
        "apply.",
    )
    decimal: Literal["point", "comma"] | None = Field(
        None, description="The decimal mark of numbers. When unset, it is detected."
    )
    day_first: Flag | None = Field(
        None, description="Whether 01/02/2024 means the first of February. When unset, the file's other dates decide."
    )
    lists: dict[Name, Separator] = Field(
        {},
        description="The columns, or patterns of columns, whose cells hold lists, each with the text that separates "
        "its entries.",
    )
    strings: Names = Field(
        [], description="The columns, or patterns of columns, whose cells are read as text whatever they look like."
    )
