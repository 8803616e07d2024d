"""Which encoding turns a file's bytes into text."""

import json

import charset_normalizer


def encoding_of(content: bytes, other: str = "cp1252") -> str:
    """UTF-8, UTF-16 or UTF-32 if the bytes are valid in it, and otherwise `other`."""
    # IDs and numbers are no language, so the library is told to judge by validity and not by how the text reads.
    match = charset_normalizer.from_bytes(
        content,
        cp_isolation=[json.detect_encoding(content).removesuffix("-sig"), other],
        steps=1,
        chunk_size=1,
        threshold=100,
        preemptive_behaviour=False,
    ).best()
    return match.encoding if match else other
