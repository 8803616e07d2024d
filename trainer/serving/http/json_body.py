"""Parses a request's JSON, within the server's limits."""

import codecs
from typing import Any

import numpy as np
import orjson

from jagline.batches.sources.limits import MAX_COLUMNS
from jagline.trainer.serving.http.limits import Limits, Refusal

_SCANNED_BYTES = 1 << 20  # a larger body is measured before it is parsed, this much at a time
# Each list and object uses up this much of the body limit, since an empty list has 3 bytes in JSON and 64 in Python.
_BYTES_PER_CONTAINER = 16
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'{}[],"'))


def parse_json(body: bytes, limits: Limits) -> Any:
    """Returns the parsed body. Refuses one that is no JSON, or that would take too much memory once parsed."""
    if len(body) > _SCANNED_BYTES:
        _check_outline(body, limits)
    try:
        return orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise Refusal(400, f"The body is not JSON in UTF-8: {error}. For a missing number, write null.") from None


def _check_outline(body: bytes, limits: Limits) -> None:
    """Counts the rows and the containers of JSON by its punctuation, and stops at the first excess."""
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")  # after this, every quote starts or ends a string
    ends_in_string = False
    depth = 0
    commas = 0
    containers = 0
    for start in range(0, len(body), _SCANNED_BYTES):
        marks = np.frombuffer(body[start : start + _SCANNED_BYTES].translate(None, _NOT_PUNCTUATION), np.uint8)
        in_string = np.logical_xor.accumulate(np.append(ends_in_string, marks == ord('"')))
        marks = marks[~in_string[1:]]
        ends_in_string = in_string[-1]
        opens = (marks == ord("[")) | (marks == ord("{"))
        closes = (marks == ord("]")) | (marks == ord("}"))
        depths = np.cumsum(np.append(depth, opens.astype(np.int8) - closes))
        # Rows lie at depth 2, in a list within the body's object.
        commas += int(np.count_nonzero((marks == ord(",")) & (depths[1:] == 2)))
        depth = depths[-1]
        containers += int(np.count_nonzero(opens))
        # The commas between a context's columns lie at that depth too. The exact check comes after parsing.
        if commas >= limits.rows + MAX_COLUMNS:
            raise Refusal(413, f"The request has more than the limit of {limits.rows:,} rows (--max-rows). Split it.")
        if containers > limits.body_bytes // _BYTES_PER_CONTAINER:
            raise Refusal(413, "The request has too many lists and objects for --max-body. Split it.")
