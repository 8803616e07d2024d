"""Keeps clients that connect and then stall from using up the server's sockets or its log."""

import asyncio
import logging
import resource
import time
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

from jagline.trainer.serving.http.limits import Limits

# asyncio accepts this many connections in one go, before any can be dropped. A few such rounds must fit in the files
# that are kept spare.
ACCEPTED_AT_ONCE = 32
_SPARE_FILES = 256
_RECORDS_PER_MINUTE = 10


class _GatheringTransport:
    """Sends what is written in one turn of the event loop together.

    uvicorn writes an answer's headers and its body apart, and each write costs a system call and wakes the client.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._parts: list[bytes] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._parts:
            asyncio.get_running_loop().call_soon(self.flush)
        self._parts.append(data)

    def flush(self) -> None:
        if self._parts and not self._transport.is_closing():
            self._transport.write(b"".join(self._parts))
        self._parts.clear()

    def close(self) -> None:
        self.flush()
        self._transport.close()


def guarded_protocol(limits: Limits) -> type[asyncio.Protocol]:
    """Returns an HTTP protocol for uvicorn that drops stalled connections, after a timeout or to make room.

    uvicorn's own protocol waits for a request forever, and at its connection limit it answers 503 to all, even /health.
    """
    max_connections = _max_connections(limits)
    connections: dict[Any, None] = {}  # an ordered set, in which the one that has waited longest comes first

    class Guarded(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
        _timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:
            super().connection_made(_GatheringTransport(transport))
            self._start_waiting(limits.idle_seconds)
            if len(connections) > max_connections:
                # The new connection has sent nothing yet, so it is the one to go if all others are being answered.
                longest_stalled = next(connection for connection in connections if connection._is_stalled())
                longest_stalled._drop()

        def on_response_complete(self) -> None:
            self.transport.flush()
            if self in connections:
                self._start_waiting(limits.idle_seconds if self.flow.write_paused else limits.keep_alive_seconds)
            super().on_response_complete()

        def connection_lost(self, error: Exception | None) -> None:
            self._forget()
            super().connection_lost(error)

        def _is_stalled(self) -> bool:
            """Returns whether the server is waiting for the client to send a request, or to take an answer."""
            return bool(self.cycle is None or self.cycle.response_complete or self.flow.write_paused)

        def _start_waiting(self, seconds: float) -> None:
            self._forget()
            connections[self] = None
            self._timer = self.loop.call_later(seconds, self._time_out)

        def _time_out(self) -> None:
            if self._is_stalled():
                self._drop()
            else:
                self._start_waiting(limits.idle_seconds)

        def _drop(self) -> None:
            self._forget()
            self.transport.abort()

        def _forget(self) -> None:
            connections.pop(self, None)
            if self._timer:
                self._timer.cancel()

    return Guarded


def _max_connections(limits: Limits) -> int:
    """Returns `limits.connections`, or fewer if the process may not open that many files."""
    max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if max_files == resource.RLIM_INFINITY:
        return limits.connections
    return min(limits.connections, max(max_files - _SPARE_FILES, max_files // 4))


class LogBudget(logging.Filter):
    """Lets only a few records through each minute. It is for the loggers that any client can set off."""

    def __init__(self) -> None:
        super().__init__()
        self._minute = 0
        self._records = 0

    def filter(self, record: logging.LogRecord) -> bool:
        minute = int(time.monotonic() // 60)
        if minute != self._minute:
            self._minute = minute
            self._records = 0
        self._records += 1
        if self._records == _RECORDS_PER_MINUTE:
            record.msg = f"{record.getMessage()} (More are left out for up to a minute.)"
            record.args = None
        return self._records <= _RECORDS_PER_MINUTE
