"""Checks the version of a stored format."""

from jagline.configs.common.errors import UserError


def check_format(stored: int, newest_known: int, what: object) -> None:
    """Refuses something that a later release wrote. `what` names it, as a path or as the start of a sentence."""
    if stored > newest_known:
        raise UserError(f"{what} was written by a newer jagline, so it stays as it is. Upgrade jagline to use it.")
