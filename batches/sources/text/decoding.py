"""A text file, however compressed and encoded, as blocks of whole UTF-8 lines that end in a line feed."""

import codecs
import contextlib
import logging
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from jagline.batches.sources.files import DataFile, brief
from jagline.batches.sources.limits import MAX_LINE_BYTES
from jagline.configs.common.errors import UserError

log = logging.getLogger("jagline")

BLOCK_BYTES = 8 << 20

_ARROW_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}
_ARROW_CODECS |= {b"BZh%d%s" % (level, start): "bz2" for level in range(1, 10) for start in (b"1AY", b"\x17rE")}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_FORMATS = {
    b"PAR1": "compressed Parquet; decompress it",
    b"ARROW1": "an Arrow or Feather file; save it as Parquet",
    b"Obj\x01": "an Avro file; save it as Parquet",
    b"ORC\n": "an ORC file; save it as Parquet",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"SQLite format 3": "an SQLite database; export the table as CSV or Parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
}
_UNPACK_ERRORS = (OSError, EOFError, ValueError, RuntimeError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


def line_blocks(file: DataFile, encoding: str | None) -> Iterator[bytes]:
    pending, line = b"", 1
    for data in _as_utf8(file, encoding):
        data = pending + data
        held = b"\r" if data.endswith(b"\r") else b""  # its line feed may open the next chunk
        if b"\r" in data:
            data = data.removesuffix(held).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if b"\0" in data:
            line += data.count(b"\n", 0, data.index(b"\0"))
            raise UserError(f"{file.name} is neither Parquet nor text: line {line} holds a zero byte. Save it again.")
        if (data.find(b"\n") if b"\n" in data else len(data)) > MAX_LINE_BYTES:
            raise UserError(
                f"Line {line} of {file.name} is longer than the limit of {MAX_LINE_BYTES >> 20} MiB. "
                "Write one row per line."
            )
        end = data.rfind(b"\n") + 1
        pending = data[end:] + held
        if end:
            line += data.count(b"\n")
            yield data[:end]
    if pending := pending.rstrip(b"\r\x1a"):  # DOS ends a file with Ctrl-Z
        yield pending + b"\n"


def _as_utf8(file: DataFile, encoding: str | None) -> Iterator[bytes]:
    decoder, guessing, line = None, False, 1
    for chunk in _unpacked(file):
        if decoder is None:
            if other := next((what for magic, what in _OTHER_FORMATS.items() if chunk.startswith(magic)), None):
                raise UserError(f"{file.name} is {other}.")
            encoding = encoding or _evident_encoding(chunk)
            guessing, encoding = encoding is None, encoding or "utf-8"
            decoder = codecs.getincrementaldecoder(encoding)()
        held = decoder.getstate()[0]
        if encoding == "utf-8" and not held and chunk.isascii():
            data = chunk
        else:
            if guessing and b"\0" not in chunk and _is_legacy(held + chunk, final=not chunk):
                log.warning(
                    "%s is not UTF-8, so it is read as Windows-1252. If not, set data.text.encoding.", file.name
                )
                encoding, decoder, chunk = "cp1252", codecs.getincrementaldecoder("cp1252")(), held + chunk
            try:
                # Files joined end to end have byte order marks inside them too.
                data = decoder.decode(chunk, final=not chunk).replace("\ufeff", "").encode()
            except UnicodeError as error:
                if guessing and b"\0" in chunk:
                    raise UserError(f"{file.name} is neither Parquet nor text. Save it as Parquet or CSV.") from None
                line += chunk.count(b"\n", 0, getattr(error, "start", 0))
                raise UserError(
                    f"Line {line} of {file.name} is not valid {encoding}. Set data.text.encoding, or save it as UTF-8."
                ) from None
            guessing = guessing and encoding == "utf-8" and data.isascii()
        line += data.count(b"\n")
        yield data


def _evident_encoding(start: bytes) -> str | None:
    if start.startswith(codecs.BOM_UTF8):
        return "utf-8"
    if marked := next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None):
        return marked
    even, odd = start[0:512:2], start[1:512:2]
    for name, high, low in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        if high.count(0) > len(high) / 2 and low.count(0) <= len(low) / 20:
            return name
    return None


def _is_legacy(data: bytes, final: bool) -> bool:
    """Whether the bytes beyond ASCII are of a one-byte encoding, and not UTF-8 with a few damaged ones."""
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(data, final)
    invalid = text.count("\ufffd") - data.count("\ufffd".encode())
    return invalid > len(text) - len(text.encode("ascii", "ignore")) - invalid


def _unpacked(file: DataFile) -> Iterator[bytes]:
    """The decompressed bytes in chunks, the last of which is empty."""
    with file.open() as raw:
        try:
            file.remember(raw)
            magic = raw.read_at(8, 0) if file.size else b""
            raw.seek(0)
            with _decompressor(file, raw, magic) as stream:
                while chunk := stream.read(BLOCK_BYTES):
                    yield chunk
        except UserError:
            raise
        except (*_UNPACK_ERRORS, pa.ArrowException) as error:
            raise UserError(f"{file.name} is damaged or cut short: {brief(error)}. Copy it again.") from None
    file.check_unchanged()
    yield b""


def _decompressor(file: DataFile, raw: pa.NativeFile, magic: bytes) -> Any:
    if codec := next((codec for start, codec in _ARROW_CODECS.items() if magic.startswith(start)), None):
        return pa.CompressedInputStream(raw, codec)
    if magic.startswith(b"\xfd7zXZ"):
        return lzma.open(raw)
    if not magic.startswith(b"PK\x03\x04"):
        return contextlib.nullcontext(raw)
    archive = zipfile.ZipFile(raw)
    members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if "[Content_Types].xml" in members or "mimetype" in members:
        raise UserError(f"{file.name} is a spreadsheet or another office document. Save it as CSV.")
    if len(members) != 1:
        raise UserError(f"{file.name} is an archive of {len(members)} files. Unpack it, and name the data files.")
    return archive.open(members[0])
