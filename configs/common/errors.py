"""The error that a user can fix, and the helpers that word it."""

import difflib
import errno
import os
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in the input. The message names the file, column or key, and the remedy; commands exit 2 on it."""


class StoreError(Exception):
    """An object store refused a request or stayed down, or the job lost its lease there. Commands exit 2 on it.

    It is neither a UserError nor an OSError, so that no code takes an outage for a missing or damaged file.
    """


def lacks_space(error: BaseException | None) -> bool:
    """Whether a full disk, a quota or a limit on a file's size is behind this error.

    It goes by the system's wording, as an error from DuckDB or from another rank has no number.
    """
    signs = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
    while error is not None:
        if any(sign in str(error) for sign in signs):
            return True
        error = error.__cause__ or error.__context__
    return False


def suggestion(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `name`, or lists the first few when none is near."""
    known = list(choices)
    if nearest := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    listed = ", ".join(map(repr, known[:12])) + (", ..." if len(known) > 12 else "")
    return f"The choices are {listed}." if known else "There are none to choose from."
