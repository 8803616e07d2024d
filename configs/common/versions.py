"""The one check of a stored format's version."""

from jagline.configs.common.errors import UserError


def check_format(stored: int, newest_known: int, what: object) -> None:
    """Refuses `what`, a path or the start of a sentence, if a later release wrote it."""
    if stored > newest_known:
        raise UserError(f"{what} was written by a newer jagline, so it stays as it is. Upgrade jagline to use it.")
