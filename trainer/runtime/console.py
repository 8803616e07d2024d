"""Logs to stderr, with control characters and credentials taken out. This module does not import torch."""

import logging
import os
import re
import sys

log = logging.getLogger("jagline")


def printable(text: str) -> str:
    """Escapes control characters, with which a column's name could otherwise take over a terminal."""
    return "".join(
        char if char.isprintable() or char == "\n" else char.encode("unicode_escape").decode() for char in text
    )


def without_secrets(text: str) -> str:
    """Takes the credentials out of every URI in a message, whoever wrote it."""
    if "://" not in text:
        return text
    from jagline.batches.sources.files import redact

    return re.sub(r"[A-Za-z][\w+.-]*://\S+", lambda uri: redact(uri[0]), text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # `sys.stderr` is looked up each time, because a live progress bar replaces it.
        print(prefix + printable(without_secrets(self.format(record))), file=sys.stderr, flush=True)


def configure_logging() -> None:
    """Sets up logging, unless the caller has done so for jagline. Ranks other than 0 log only warnings."""
    if not log.handlers and log.level == logging.NOTSET:
        log.addHandler(_Handler())
        log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
        log.propagate = False
