"""The errors that a user can act on, and helpers for their messages."""

import difflib
import errno
import os
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in the input or the config. The message names the file, column or key, and the remedy.

    Commands print the message without a traceback, and exit with status 2. Raise it in your own features, tasks and
    sources to get the same treatment.

    Example:
        ```python
        from jagline.configs import UserError, load_config

        try:
            load_config(overrides=["train.epoch=3"])
        except UserError as error:
            print(error)  # The config: unknown key 'train.epoch'. Did you mean 'train.epochs'?
        ```
    """


class StoreError(Exception):
    """An object store refused a request or stayed down, or the job lost its lease on a folder there.

    Commands print the message and exit with status 2. It is neither a `UserError` nor an `OSError`, so that no handler
    mistakes an outage for a missing or damaged file.

    Example:
        ```python
        from jagline.configs import StoreError
        from jagline.trainer import Predictor


        def reload(location, current):
            try:
                return Predictor.load(location)
            except StoreError:
                return current  # Keep the model that is loaded until the store is back.
        ```
    """


def lacks_space(error: BaseException | None) -> bool:
    """Returns whether this error was caused by a full disk, a quota or a limit on a file's size.

    It looks for the system's messages, because an error from DuckDB or from another rank carries no errno.
    """
    messages = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
    while error is not None:
        if any(message in str(error) for message in messages):
            return True
        error = error.__cause__ or error.__context__
    return False


def suggestion(name: str, choices: Iterable[str]) -> str:
    """Returns a sentence that offers the choice nearest to `name`, or lists the first few if none is near."""
    known = list(choices)
    if nearest := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    listed = ", ".join(map(repr, known[:12])) + (", ..." if len(known) > 12 else "")
    return f"The choices are {listed}." if known else "There are none to choose from."
