"""Logs on stderr, with users' text kept as text. Imports no torch."""

import logging
import os
import re
import sys

log = logging.getLogger("jagline")


def printable(text: str) -> str:
    """Spells out control characters, by which a column's name could take over a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def without_secrets(text: str) -> str:
    """Takes the credentials out of every URI in a message, whoever wrote it."""
    if "://" not in text:
        return text
    from jagline.batches.sources.files import redact

    return re.sub(r"[A-Za-z][\w+.-]*://\S+", lambda uri: redact(uri[0]), text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, because a live progress bar swaps it.
        print(prefix + printable(without_secrets(self.format(record))), file=sys.stderr, flush=True)


def configure_logging() -> None:
    """Unless the caller has set up logging for jagline. Rank 0 speaks for all, bar warnings."""
    if not log.handlers and log.level == logging.NOTSET:
        log.addHandler(_Handler())
        log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
        log.propagate = False
