"""Checks for optional packages, before the slow work that needs them starts."""

from importlib.util import find_spec

from jagline.configs.common.errors import UserError


def require_extra(extra: str, purpose: str, *packages: str) -> None:
    """Raises a `UserError` that names the `extra` to install, if any of these packages is missing."""
    for package in packages:
        # `find_spec("a.b")` imports `a`, and raises if that is missing, so each parent is looked for first.
        parts = package.split(".")
        if not all(find_spec(".".join(parts[: depth + 1])) for depth in range(len(parts))):
            raise UserError(f"{purpose} needs {package}. Install jagline with its `{extra}` extra.")
