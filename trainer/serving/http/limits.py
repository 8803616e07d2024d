"""What the server accepts. Imports nothing heavy, since the command line shows these defaults."""

from dataclasses import dataclass

from jagline.configs.common.errors import UserError

# Dictionaries, and a context repeated for each candidate, make a request grow. This is the most, in body limits.
_GROWTH = 8


class Refusal(UserError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Limits:
    rows: int = 10_000
    body_bytes: int = 16 << 20
    pending: int = 256  # requests being read, queued or scored
    batch_rows: int = 2048  # of a micro-batch, unless one request has more
    connections: int = 1024
    history: int = 10_000  # the newest events that the state keeps of a user
    idle_seconds: float = 10.0  # for a connection to send a request's headers, or to take its answer
    keep_alive_seconds: float = 75.0  # between two requests. Proxies commonly keep their connections for 60
    explained_rows: int = 256  # of a request to /explain, in which a row costs about a thousand predictions
    pending_explanations: int = 4
    explanation_seconds: float = 30.0  # of work on one request to /explain

    def check_rows(self, rows: int) -> None:
        if rows > self.rows:
            raise Refusal(413, f"The request has {rows:,} rows and the limit is {self.rows:,} (--max-rows). Split it.")

    def check_growth(self, size: int) -> None:
        if size > _GROWTH * self.body_bytes:
            raise Refusal(413, f"The request expands to more than {_GROWTH} times --max-body. Split it.")
