"""Logs on stderr, with users' text kept as text. Imports no torch."""

import logging
import os
import sys

log = logging.getLogger("jagline")


def printable(text: str) -> str:
    """Spells out control characters, by which a column's name could take over a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, because a live progress bar swaps it.
        print(prefix + printable(self.format(record)), file=sys.stderr, flush=True)


def configure_logging() -> None:
    """Unless the caller has set up logging for jagline. Rank 0 speaks for all, bar warnings."""
    if not log.handlers and log.level == logging.NOTSET:
        log.addHandler(_Handler())
        log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
        log.propagate = False
