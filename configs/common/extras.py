"""Optional packages, checked before the slow work that needs them."""

from importlib.util import find_spec

from jagline.configs.common.errors import UserError


def require_extra(extra: str, purpose: str, *packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise UserError(f"{purpose} needs {package}. Install jagline with its `{extra}` extra.")
