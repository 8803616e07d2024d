"""Who may use the state of a server that has no token."""

import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from jagline.trainer.serving.http.limits import Refusal

TOKEN_VARIABLE = "JAGLINE_SERVE_TOKEN"
_REMEDY = f"Start the server with {TOKEN_VARIABLE} set, and send that token."


@dataclass(frozen=True)
class Access:
    has_token: bool = False  # which every request has then shown
    on_loopback: bool = True

    def check_write(self, headers: Headers) -> None:
        if self.has_token:
            return
        if not self.on_loopback:
            raise Refusal(403, f"Other machines can reach this server, so it takes no write without a token. {_REMEDY}")
        self.check_read(headers)
        # Another name comes through a proxy, or from a page whose own name was made to lead here.
        if not _is_loopback(headers.get("host", "localhost")):
            raise Refusal(403, f"Without a token, the server takes writes only as localhost or 127.0.0.1. {_REMEDY}")

    def check_read(self, headers: Headers) -> None:
        """For a user's events. A browser names the page that asks, and only the server's own /docs may."""
        origin = headers.get("origin")
        host = headers.get("host", "")
        if not self.has_token and origin is not None and not (origin == f"http://{host}" and _is_loopback(host)):
            raise Refusal(403, f"Without a token, no web page may use the server's state. {_REMEDY}")


def _is_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
