"""Optional packages, checked before the slow work that needs them."""

from importlib.util import find_spec
from itertools import accumulate

from jagline.configs.common.errors import UserError


def require_extra(extra: str, purpose: str, *packages: str) -> None:
    for package in packages:
        # Looking for `a.b` imports `a`, and raises if that is missing.
        if not all(map(find_spec, accumulate(package.split("."), "{}.{}".format))):
            raise UserError(f"{purpose} needs {package}. Install jagline with its `{extra}` extra.")
