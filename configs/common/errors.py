"""The error that a user can fix, and the helpers that word it."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in the input. The message names the file, column or key, and the remedy; commands exit 2 on it."""


def suggestion(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `name`, or lists the first few when none is near."""
    known = list(choices)
    if nearest := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    listed = ", ".join(map(repr, known[:12])) + (", ..." if len(known) > 12 else "")
    return f"The choices are {listed}." if known else "There are none to choose from."
