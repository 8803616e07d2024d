"""The connector for plain files. It works out which files at a location hold rows, and in what format."""

import os
import re
from dataclasses import replace

from jagline.batches.sources.base import Source
from jagline.batches.sources.connector import Connector, ReadOptions
from jagline.batches.sources.files import DataFile, for_each, redact
from jagline.batches.sources.listing import list_files
from jagline.batches.sources.parquet import ParquetSource
from jagline.batches.sources.partitions import files_that_may_match
from jagline.configs.common.errors import UserError

_PARQUET = re.compile(r"\.(parquet|parq|pq|pqt)$")
_TEXT = re.compile(
    r"(\.(csv|tsv|tab|psv|jsonl|ndjson|libsvm|svm|libffm|ffm|inter)|^part-.*\.(json|txt))"
    r"([-._]\d[-_\d]*)?"  # as logrotate numbers or dates its files
    r"(\.(gz|bz2|xz|zst|zstd|lz4|zip))?$"
)
# These files lie beside data, and hold no rows.
_COMPANION = re.compile(
    r"^(readme|licen[cs]e|notice|changelog|copying|manifest|makefile|(md5|sha\d+)sums)(\.\w+)?$|_\$folder\$$"
    r"|^(notes?|todo|about|description|info|version|requirements|success|done)(\.txt)?$"
    r"|^(schema|truth|expected|meta|metadata|config|stats|dataset_info)\.json$|^(thumbs\.db|desktop\.ini)$"
    r"|\.(crc|md|rst|ya?ml|toml|ini|cfg|py|ipynb|sh|sql|html?|pdf|png|jpe?g|svg|md5|sha\d+|names|lock|metadata)$"
)
_FORMATS = ("Parquet", "ORC", "text")
_PART = re.compile(r"(part[-_.]|\d)[^.]*$")


class Files(Connector):
    """Opens a file, folder, glob or URI, or a list of those."""

    def check_exists(self) -> None:
        for location in self._locations():
            list_files(location)

    def open(self, options: ReadOptions) -> Source:
        locations = self._locations()
        more = f" and {len(locations) - 3} more" if len(locations) > 3 else ""
        name = ", ".join(map(redact, locations[:3])) + more
        files_with_formats = [pair for location in locations for pair in _data_files(location)]
        files = [file for file, _ in files_with_formats]
        formats = {file_format: file for file, file_format in reversed(files_with_formats)}
        if len(formats) > 1:
            kinds = " and ".join(
                f"{file_format} ({formats[file_format].name})" for file_format in _FORMATS if file_format in formats
            )
            raise UserError(f"{name} mixes {kinds}. Choose one kind with a glob such as '*.parquet'.")
        (file_format,) = formats
        if options.condition:
            pruned = files_that_may_match(files, options.condition, options.text_columns)
            if len(pruned.files) < len(files):
                text_columns = [*options.text_columns, *pruned.text_columns]
                source = _open(name, file_format, pruned.files, replace(options, text_columns=text_columns))
                # A column stored in the files overrides a folder's name. Pruning by that name would then be wrong.
                if pruned.condition_columns <= source.folder_columns:
                    return source
        return _open(name, file_format, files, options)

    def _locations(self) -> list[str]:
        location = self.location
        locations = list(location) if isinstance(location, list | tuple) else [location]
        if not locations or not all(isinstance(item, str | os.PathLike) for item in locations):
            raise UserError(
                "Data must be a file, folder, glob or URI, a list of those, Arrow data, a DataFrame or a list of "
                f"dicts, not {'a ' + type(location).__name__ if locations else 'an empty list'}."
            )
        return [os.fsdecode(item) for item in locations]


def _open(name: str, file_format: str, files: list[DataFile], options: ReadOptions) -> Source:
    if file_format == "Parquet":
        return ParquetSource(name, files, options.text_columns)
    if file_format == "ORC":
        from jagline.batches.sources.orc import OrcSource

        return OrcSource(name, files, options.text_columns)
    from jagline.batches.sources.text.source import TextSource

    return TextSource(name, files, options.text, options.text_columns, options.contract, options.every_row)


def _data_files(location: str) -> list[tuple[DataFile, str]]:
    """Returns the location's data files, each with one of `_FORMATS`."""
    files = [file for file in list_files(location) if file.named or not _is_companion(_base_name(file))]
    if not files:
        raise UserError(
            f"{redact(location)} holds no data file. jagline reads Parquet, ORC, CSV, JSON Lines and libsvm."
        )
    formats = for_each(_format, files)
    known_format = next((file_format for file_format in _FORMATS if file_format in formats), None)
    for file, file_format in zip(files, formats, strict=True):
        if known_format and not file_format and not _PART.match(_base_name(file)):
            raise UserError(
                f"{file.name} is not named like the data files beside it, so it may or may not hold rows. Move it "
                "away, or choose the files with a glob or a list."
            )
    return [(file, file_format or known_format or "text") for file, file_format in zip(files, formats, strict=True)]


def _is_companion(name: str) -> bool:
    return bool(_COMPANION.search(name)) and not (_PARQUET.search(name) or _TEXT.search(name))


def _base_name(file: DataFile) -> str:
    return os.path.basename(file.path).lower()


def _format(file: DataFile) -> str | None:
    name = _base_name(file)
    if _PARQUET.search(name):
        return "Parquet"
    start = file.head(64)
    if start[:4] in (b"PAR1", b"PARE"):
        return "Parquet"
    # ORC's magic alone is not enough, since a CSV header may start with ORCID.
    if name.endswith(".orc") or re.match(rb"(?s)ORC.*[\0-\x08]", start):
        return "ORC"
    return "text" if _TEXT.search(name) else None
