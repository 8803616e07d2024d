"""The limits on what the server accepts. This module imports nothing heavy, since `--help` shows the defaults."""

from dataclasses import dataclass

from jagline.configs.common.errors import UserError

# A request grows when its dictionaries are expanded, or its context is repeated for each candidate. It may grow to this
# many times the body limit.
_GROWTH = 8


class Refusal(UserError):
    """A user's error with the HTTP status to answer it with. Any other `UserError` is answered with 422."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Limits:
    """The server's limits.

    Attributes:
        rows: The most rows, candidates or items in a request.
        body_bytes: The largest body of a request.
        pending: The most requests that are being read, queued or scored at once.
        batch_rows: The most rows in a micro-batch, unless a single request has more.
        connections: The most open connections.
        history: How many of a user's newest events the state keeps.
        idle_seconds: How long a connection may take to send a request's headers, or to take its answer.
        keep_alive_seconds: How long a connection may rest between two requests. Proxies commonly keep theirs for 60.
        explained_rows: The most rows in a request to /explain, where a row costs about a thousand predictions.
        pending_explanations: The most requests to /explain at once.
        explanation_seconds: The longest time to work on one request to /explain.
    """

    rows: int = 10_000
    body_bytes: int = 16 << 20
    pending: int = 256
    batch_rows: int = 2048
    connections: int = 1024
    history: int = 10_000
    idle_seconds: float = 10.0
    keep_alive_seconds: float = 75.0
    explained_rows: int = 256
    pending_explanations: int = 4
    explanation_seconds: float = 30.0

    def check_rows(self, rows: int) -> None:
        if rows > self.rows:
            raise Refusal(413, f"The request has {rows:,} rows and the limit is {self.rows:,} (--max-rows). Split it.")

    def check_growth(self, size: int) -> None:
        if size > _GROWTH * self.body_bytes:
            raise Refusal(413, f"The request expands to more than {_GROWTH} times --max-body. Split it.")
