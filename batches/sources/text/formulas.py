"""Keeps text that jagline writes into a CSV from running as a spreadsheet formula, and reads it back as it was."""

import pyarrow as pa

from jagline.batches.sources.cells import replaced

# Text that already has apostrophes before a formula gets one more, so that removing one always restores it.
_FORMULA_START = r"'*(?:\s*[-=+@\x{ff0d}\x{ff1d}\x{ff0b}\x{ff20}]|[\t\r\n])"


def escaped(text: pa.Array) -> pa.Array:
    """Puts an apostrophe before each cell that a spreadsheet might run as a formula."""
    return replaced(text, f"^({_FORMULA_START})", r"'\1")


def unescaped(text: pa.Array) -> pa.Array:
    return replaced(text, f"^'({_FORMULA_START})", r"\1")
