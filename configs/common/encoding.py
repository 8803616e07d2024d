"""Detects the encoding of a text file."""

import json

import charset_normalizer

from jagline.configs.common.errors import UserError


def encoding_of(content: bytes, other: str = "cp1252") -> str:
    """Returns UTF-8, UTF-16 or UTF-32 if the bytes are valid in that encoding, and otherwise `other`."""
    # IDs and numbers do not read like any language, so the library is told to judge only whether the bytes are valid.
    match = charset_normalizer.from_bytes(
        content,
        cp_isolation=[json.detect_encoding(content).removesuffix("-sig"), other],
        steps=1,
        chunk_size=1,
        threshold=100,
        preemptive_behaviour=False,
    ).best()
    return match.encoding if match else other


def check_not_mixed(text: str, encoding: str, name: str, first_line: int = 1) -> None:
    """Refuses text in a legacy encoding that also has lines in UTF-8, since those lines would be garbled."""
    if encoding.startswith("utf") or text.isascii():
        return
    import ftfy

    for number, line in enumerate(text.split("\n"), first_line):
        if not line.isascii() and ftfy.fix_encoding(line) != line:
            raise UserError(
                f"{name} mixes encodings: line {number} has UTF-8, but not all of the file is UTF-8. "
                "Save all of it as UTF-8."
            )
