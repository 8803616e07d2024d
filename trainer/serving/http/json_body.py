"""Parses a request's JSON, within the server's limits."""

from typing import Any

import numpy as np
import orjson

from jagline.batches.sources.limits import MAX_COLUMNS
from jagline.trainer.serving.http.limits import Limits, Refusal

_SCANNED_BYTES = 1 << 20  # a larger body is measured before it is parsed, this much at a time
_BYTES_PER_CONTAINER = 16  # of the body limit. An empty list is 3 bytes in JSON, and 64 in Python
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'{}[],"'))


def parse_json(body: bytes, limits: Limits) -> Any:
    if len(body) > _SCANNED_BYTES:
        _check_outline(body, limits)
    try:
        return orjson.loads(body.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise Refusal(400, f"The body is not JSON in UTF-8: {error}. For a missing number, write null.") from None


def _check_outline(body: bytes, limits: Limits) -> None:
    """Counts the rows and the containers of JSON by its punctuation, and stops at the first excess."""
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    quoted = False
    depth = 0
    commas = 0
    containers = 0
    for start in range(0, len(body), _SCANNED_BYTES):
        marks = np.frombuffer(body[start : start + _SCANNED_BYTES].translate(None, _NOT_PUNCTUATION), np.uint8)
        inside = np.logical_xor.accumulate(np.append(quoted, marks == ord('"')))
        marks = marks[~inside[1:]]
        quoted = inside[-1]
        opens, closes = ((marks == a) | (marks == b) for a, b in (b"[{", b"]}"))
        depths = np.cumsum(np.append(depth, opens.astype(np.int8) - closes))
        commas += int(np.count_nonzero((marks == ord(",")) & (depths[1:] == 2)))
        depth = depths[-1]
        containers = containers + int(np.count_nonzero(opens))
        if commas >= limits.rows + MAX_COLUMNS:  # those of a context count too, so the exact check comes later
            raise Refusal(413, f"The request has more than the limit of {limits.rows:,} rows (--max-rows). Split it.")
        if containers > limits.body_bytes // _BYTES_PER_CONTAINER:
            raise Refusal(413, "The request has too many lists and objects for --max-body. Split it.")
