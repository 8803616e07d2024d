"""What the server accepts. Imports nothing heavy, since the command line shows these defaults."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    rows: int = 10_000
    body_bytes: int = 16 << 20
    pending: int = 256  # requests being read, queued or scored
    batch_rows: int = 2048  # of a micro-batch, unless one request has more
    connections: int = 1024
    idle_seconds: float = 10.0  # for a connection to send a request's headers, or to take its answer
