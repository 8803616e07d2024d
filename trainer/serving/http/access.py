"""Decides who may use the state of a server that has no token."""

import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from jagline.trainer.serving.http.limits import Refusal

TOKEN_VARIABLE = "JAGLINE_SERVE_TOKEN"
_REMEDY = f"Start the server with {TOKEN_VARIABLE} set, and send that token."


@dataclass(frozen=True)
class Access:
    """The server's exposure, from which it follows what a request may do.

    Attributes:
        has_token: Whether the server has a token. Every request that gets this far has then shown it.
        on_loopback: Whether the server listens on a loopback address, which other machines cannot reach.
    """

    has_token: bool = False  # which every request has then shown
    on_loopback: bool = True

    def check_write(self, headers: Headers) -> None:
        """Refuses a write, unless it has shown the token or comes directly from this machine."""
        if self.has_token:
            return
        if not self.on_loopback:
            raise Refusal(403, f"Other machines can reach this server, so it takes no write without a token. {_REMEDY}")
        self.check_read(headers)
        # Any other host name means that the request came through a proxy, or by DNS rebinding.
        if not _is_loopback(headers.get("host", "localhost")):
            raise Refusal(403, f"Without a token, the server takes writes only as localhost or 127.0.0.1. {_REMEDY}")

    def check_read(self, headers: Headers) -> None:
        """Refuses a web page's request for a user's events, unless it has shown the token.

        A browser names the asking page in `Origin`. Only the server's own /docs page is let through.
        """
        origin = headers.get("origin")
        host = headers.get("host", "")
        if self.has_token or origin is None:
            return
        is_own_page = origin == f"http://{host}" and _is_loopback(host)
        if not is_own_page:
            raise Refusal(403, f"Without a token, no web page may use the server's state. {_REMEDY}")


def _is_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
