"""Writes IDs as text for the state, so that 3 and "3" are one ID under every model."""

import unicodedata
from typing import Any

from jagline.batches.encode.arrays import BadValueError
from jagline.trainer.retrieval.attributes import from_hex

LONGEST_ID = 1024
_EXACT_FLOATS = 2.0**53


def id_text(value: Any, binary: bool = False) -> str | None:
    """Returns the text of an ID that the input contract has read, or None if it is missing. Binary IDs become hex."""
    if binary and value is not None and not isinstance(value, bytes):
        value = str(value).encode()
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return None if value is None or value == "" else str(value)


def user_id_text(value: Any, binary: bool) -> str | None:
    """Returns the text of a user's ID from a request. Raises `BadValueError` for a value that cannot be an ID."""
    if isinstance(value, bool) or not isinstance(value, str | int | float | None):
        raise BadValueError(f"{value!r:.60} is not a single ID.")
    if isinstance(value, float) and not abs(value) < _EXACT_FLOATS:
        raise BadValueError(f"{value!r} has lost digits as a floating-point number. Send such an ID as a string.")
    if isinstance(value, str):
        value = unicodedata.normalize("NFC", check_length(value))
    if binary:
        value = from_hex(value) or None
    return id_text(value, binary)


def check_length(text: str) -> str:
    if len(text) > LONGEST_ID:
        raise BadValueError(f"it has {len(text):,} characters, and the limit is {LONGEST_ID:,}.")
    return text
