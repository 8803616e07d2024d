"""From whatever the user calls their data to a `Source`."""

import os
import re
from collections.abc import Collection
from typing import Any

from jagline.batches.sources.base import Source
from jagline.batches.sources.files import DataFile, for_each, redact
from jagline.batches.sources.listing import list_files
from jagline.batches.sources.memory import MemorySource
from jagline.batches.sources.objects import is_table
from jagline.batches.sources.parquet import ParquetSource
from jagline.configs.common.errors import UserError
from jagline.configs.contract import Contract
from jagline.configs.text import TextConfig

__all__ = ["open_source", "redact"]

_PARQUET = re.compile(r"\.(parquet|parq|pq|pqt)$")
_TEXT = re.compile(
    r"(\.(csv|tsv|tab|psv|jsonl|ndjson|libsvm|svm|libffm|ffm|inter)|^part-.*\.(json|txt))"
    r"([-._]\d[-_\d]*)?"  # as logrotate numbers or dates its files
    r"(\.(gz|bz2|xz|zst|zstd|lz4|zip))?$"
)
_COMPANION = re.compile(
    r"^(readme|licen[cs]e|notice|changelog|copying|manifest|makefile|(md5|sha\d+)sums)(\.\w+)?$|_\$folder\$$"
    r"|^(notes?|todo|about|description|info|version|requirements|success|done)(\.txt)?$"
    r"|^(schema|truth|expected|meta|metadata|config|stats|dataset_info)\.json$|^(thumbs\.db|desktop\.ini)$"
    r"|\.(crc|md|rst|ya?ml|toml|ini|cfg|py|ipynb|sh|sql|html?|pdf|png|jpe?g|svg|md5|sha\d+|names|lock|metadata)$"
)
_FORMATS = ("Parquet", "ORC", "text")
_PART = re.compile(r"(part[-_.]|\d)[^.]*$")


def open_source(
    location: Any,
    text: TextConfig | None = None,
    text_columns: Collection[str] = (),
    contract: Contract | None = None,
    every_row: bool = False,
) -> Source:
    """Opens a file, folder, glob or URI, a list of those, anything with Arrow's stream interface, or a list of dicts.

    `text_columns` stay strings in text files and folder names, even where every value looks like a number.
    Text is parsed as `contract` says, and `with_contract` does the rest. A row of empty cells counts with `every_row`.
    """
    if isinstance(location, Source):
        return location
    if is_table(location):
        return MemorySource(location, contract=contract)
    locations = list(location) if isinstance(location, list | tuple) else [location]
    if not locations or not all(isinstance(item, str | os.PathLike) for item in locations):
        raise UserError(
            "Data must be a file, folder, glob or URI, a list of those, Arrow data, a DataFrame or a list of dicts, "
            f"not {'a ' + type(location).__name__ if locations else 'an empty list'}."
        )
    locations = [os.fsdecode(item) for item in locations]
    name = ", ".join(map(redact, locations[:3])) + (f" and {len(locations) - 3} more" if len(locations) > 3 else "")
    found = [pair for item in locations for pair in _data_files(item)]
    files = [file for file, _ in found]
    formats = {form: file for file, form in reversed(found)}
    if len(formats) > 1:
        kinds = " and ".join(f"{form} ({formats[form].name})" for form in _FORMATS if form in formats)
        raise UserError(f"{name} mixes {kinds}. Choose one kind with a glob such as '*.parquet'.")
    if "Parquet" in formats:
        return ParquetSource(name, files, text_columns)
    if "ORC" in formats:
        from jagline.batches.sources.orc import OrcSource

        return OrcSource(name, files, text_columns)
    from jagline.batches.sources.text.source import TextSource

    return TextSource(name, files, text or TextConfig(), text_columns, contract or Contract(), every_row)


def _data_files(location: str) -> list[tuple[DataFile, str]]:
    """The location's data files, each with one of `_FORMATS`."""
    files = [file for file in list_files(location) if file.named or not _is_companion(_base_name(file))]
    if not files:
        raise UserError(
            f"{redact(location)} holds no data file. jagline reads Parquet, ORC, CSV, JSON Lines and libsvm."
        )
    formats = for_each(_format, files)
    evident = next((form for form in _FORMATS if form in formats), None)
    for file, form in zip(files, formats, strict=True):
        if evident and not form and not _PART.match(_base_name(file)):
            raise UserError(
                f"{file.name} is not named like the data files beside it, so it may or may not hold rows. Move it "
                "away, or choose the files with a glob or a list."
            )
    return [(file, form or evident or "text") for file, form in zip(files, formats, strict=True)]


def _is_companion(name: str) -> bool:
    return bool(_COMPANION.search(name)) and not (_PARQUET.search(name) or _TEXT.search(name))


def _base_name(file: DataFile) -> str:
    return os.path.basename(file.path).lower()


def _format(file: DataFile) -> str | None:
    name = _base_name(file)
    if _PARQUET.search(name) or (start := file.head(64))[:4] in (b"PAR1", b"PARE"):
        return "Parquet"
    if name.endswith(".orc") or re.match(rb"(?s)ORC.*[\0-\x08]", start):  # a header may start with ORCID
        return "ORC"
    return "text" if _TEXT.search(name) else None
