"""Reads a text file, however it is compressed and encoded, as blocks of whole lines that end in a line feed."""

import io
import logging
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from jagline.batches.sources.files import DataFile, brief
from jagline.batches.sources.limits import MAX_LINE_BYTES
from jagline.configs.common.encoding import check_not_mixed, encoding_of
from jagline.configs.common.errors import UserError

log = logging.getLogger("jagline")

BLOCK_BYTES = 8 << 20
SAMPLE_BYTES = 32 << 20

_CODECS = {
    rb"\x1f\x8b": "gzip",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"\x04\x22\x4d\x18": "lz4",
    rb"BZh\d(1AY|\x17rE)": "bz2",
}
_OTHER_FORMATS = {
    rb"PAR1": "compressed Parquet; decompress it",
    rb"ARROW1": "an Arrow or Feather file; save it as Parquet",
    rb"Obj\x01": "an Avro file; save it as Parquet",
    rb"(?s).{3}\0{5}.{4}[\n\x12]": "a TFRecord file, which jagline does not read; save its examples as Parquet",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    rb"SQLite format 3": "an SQLite database; export the table as CSV or Parquet",
    rb"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
}
_UNPACK_ERRORS = (OSError, EOFError, ValueError, RuntimeError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


def line_blocks(file: DataFile, encoding: str | None, fallback: str | None = None) -> Iterator[str]:
    """Yields the file's text in blocks. Without `encoding`, a file that is not Unicode is read in `fallback`."""
    line = 1
    with file.open() as raw:
        try:
            file.remember(raw)
            stream = io.BufferedReader(_decompressed(file, raw), SAMPLE_BYTES)
            sample = stream.peek(1)
            for magic, description in _OTHER_FORMATS.items():
                if re.match(magic, sample):
                    raise UserError(f"{file.name} is {description}.")
            if len(sample) == SAMPLE_BYTES:  # The sample must not end within a character.
                sample = sample[
                    : next((end for end in range(len(sample), 0, -4) if sample[end - 2 : end].isascii()), 0)
                ]
            is_detected = encoding is None
            encoding = encoding or encoding_of(sample, fallback or "cp1252")
            del sample
            text = io.TextIOWrapper(stream, encoding)
            while block := text.read(BLOCK_BYTES) + text.readline(MAX_LINE_BYTES):
                if "\0" in block:
                    line += block.count("\n", 0, block.index("\0"))
                    raise UserError(f"{file.name} is neither Parquet nor text: line {line} holds a zero byte.")
                if is_detected:
                    check_not_mixed(block, encoding, file.name, line)
                if is_detected and encoding == "cp1252" and fallback != "cp1252" and line == 1:
                    message = "%s is not UTF-8, so it is read as Windows-1252. If not, set data.text.encoding."
                    log.warning(message, file.name)
                line += block.count("\n")
                if len(block) - block.rfind("\n", 0, -1) - 1 > MAX_LINE_BYTES:
                    raise UserError(
                        f"Line {line - block.endswith(chr(10))} of {file.name} is longer than the limit of "
                        f"{MAX_LINE_BYTES >> 20} MiB. Write one row per line."
                    )
                # Files joined end to end have byte order marks inside them, and DOS ends a file with Ctrl-Z.
                yield block.replace("\ufeff", "").rstrip("\x1a").removesuffix("\n") + "\n"
        except UserError:
            raise
        except UnicodeError as error:
            undecoded = getattr(error, "object", b"")
            if b"\0" in undecoded and not str(encoding).startswith("utf"):
                raise UserError(f"{file.name} is neither Parquet nor text. Save it as Parquet or CSV.") from None
            line += undecoded.count(b"\n", 0, getattr(error, "start", 0))
            raise UserError(
                f"{file.name} is not valid {encoding} near line {line}. Set data.text.encoding, or save it as UTF-8."
            ) from None
        except (*_UNPACK_ERRORS, pa.ArrowException) as error:
            raise UserError(f"{file.name} is damaged or cut short: {brief(error)}. Copy it again.") from None
    file.check_unchanged()


def _decompressed(file: DataFile, raw: pa.NativeFile) -> Any:
    magic = raw.read_at(8, 0) if file.size else b""
    raw.seek(0)
    for start, codec in _CODECS.items():
        if re.match(start, magic):
            return pa.CompressedInputStream(raw, codec)
    if not magic.startswith(b"PK\x03\x04"):
        return lzma.open(raw) if magic.startswith(b"\xfd7zXZ") else raw
    archive = zipfile.ZipFile(raw)
    members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if "[Content_Types].xml" in members or "mimetype" in members:
        raise UserError(f"{file.name} is a spreadsheet or another office document. Save it as CSV.")
    if len(members) != 1:
        raise UserError(f"{file.name} is an archive of {len(members)} files. Unpack it, and name the data files.")
    return archive.open(members[0])
