"""The producer's end of a stream. Imports no torch."""

import atexit
import logging
import os
import re
import socket
import sys
import threading
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from jagline.batches.stream.wire import (
    ADDRESS_VARIABLE,
    TOKEN_VARIABLE,
    Address,
    Connection,
    Unreachable,
    check_size,
    pack,
    read_pem,
    write_batch,
)
from jagline.configs.common.errors import UserError

log = logging.getLogger("jagline")

_UNTRUSTED = re.compile(r"certificate.verify.failed|not in peer certificate|hostname verification", re.IGNORECASE)
_RETRY_PAUSE = 0.1
_HELLO_TIMEOUT = 5.0


class StreamClosed(Exception):
    """The trainer has stopped consuming. The batch was not acknowledged, and no later one will be."""


class StreamLost(StreamClosed):
    """The trainer vanished without a word. The batch in flight may or may not have been queued."""


class BatchRefused(UserError):
    """The trainer will not take this batch. The producer may go on with others."""


@dataclass
class _Trainer:
    run: str
    ranks: list[Connection]
    turn: int
    heartbeat: float
    max_batch_bytes: int


class StreamProducer:
    """Sends batches to a trainer's ranks in turn. A background thread finds the trainer and sends heartbeats.

    `address` is rank 0's, by default from JAGLINE_STREAM; `token` is by default from JAGLINE_STREAM_TOKEN. `tls_roots`
    is a PEM file to trust in place of the system's roots. The timeouts, in seconds, bound the wait for a trainer that
    is not up yet (`connect_timeout`), for one that no longer answers or is restarting (`retry_timeout`), and for one
    reply before the request is repeated (`request_timeout`). Back-pressure may block `send` for any length of time.
    """

    def __init__(
        self,
        address: str | None = None,
        token: str | None = None,
        tls_roots: str | Path | None = None,
        connect_timeout: float = 600.0,
        retry_timeout: float = 60.0,
        request_timeout: float = 30.0,
    ) -> None:
        address = address or os.environ.get(ADDRESS_VARIABLE)
        if not address:
            raise UserError(f"The producer has no trainer. Pass its address, or set {ADDRESS_VARIABLE} to it.")
        self._address = Address.parse(address)
        if not self._address.port:
            raise UserError(f"A producer cannot send to {address}. Give it the port that the trainer chose.")
        if tls_roots and not self._address.tls:
            raise UserError(f"tls_roots is set, but {address} is unencrypted. Write the address as flight+tls://.")
        self.id = f"{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:12]}"
        self._token = token or os.environ.get(TOKEN_VARIABLE)
        self._roots = read_pem(tls_roots, "tls_roots") if tls_roots else None
        self._connect_timeout = connect_timeout
        self._retry_timeout = retry_timeout
        self._request_timeout = request_timeout
        self._first = self._connect(self._address)
        self._trainer: _Trainer | None = None
        self._end: str | None = None  # the trainer's reason for closing the stream
        self._sequence = 0
        self._pid = os.getpid()
        self._sending = threading.Lock()
        self._greeting = threading.Lock()
        self._closed = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="jagline-heartbeat", daemon=True)
        self._heart.start()
        atexit.register(self._close_at_exit)

    def send(self, rows: Any, metadata: bytes = b"") -> None:
        """Sends an Arrow table, a record batch or a DataFrame as one batch, and returns once a rank has accepted it.

        Raises BatchRefused or StreamClosed otherwise. With no rows and no metadata there is nothing to send.
        """
        if os.getpid() != self._pid:
            raise UserError("A StreamProducer cannot cross a fork. Create one in each process.")
        if not isinstance(metadata, bytes):
            raise UserError(f"A batch's metadata must be bytes, not {type(metadata).__name__}. Encode it first.")
        batch = _as_batch(rows)
        if not batch.num_rows and not metadata:
            return
        data = write_batch(batch)
        with self._sending:
            if self._closed.is_set():
                raise StreamClosed("This producer is closed.")
            self._sequence += 1
            self._deliver(self._sequence - 1, metadata, data)

    def close(self) -> None:
        """Tells the trainer that this producer is done, waiting for one that is not up yet."""
        self._leave(failed=False, patient=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._leave(failed=kind is not None and not issubclass(kind, StreamClosed), patient=kind is None)

    def _close_at_exit(self) -> None:
        if os.getpid() == self._pid:
            self._leave(failed=hasattr(sys, "last_value"), patient=False)

    def _connect(self, address: Address) -> Connection:
        # All ranks present one certificate, which names the host that the user gave.
        return Connection(address, self._token, self._roots, self._address.host)

    def _hello(self) -> str | None:
        """One heartbeat, which also brings news of the trainer. Returns what went wrong, if anything."""
        with self._greeting:
            try:
                reply = self._first.call("hello", pack({"producer": self.id}), _HELLO_TIMEOUT)
            except Unreachable as error:
                return str(error)
            if reply["status"] == "starting":
                return "it listens, but has not opened the stream"
            if reply["status"] == "closed":
                self._end = reply["reason"]
            elif self._trainer is None or self._trainer.run != reply["run"]:
                ranks = [self._first, *(self._connect(Address.parse(other)) for other in reply["ranks"][1:])]
                self._trainer = _Trainer(
                    reply["run"], ranks, reply["first_rank"], reply["heartbeat"], reply["max_batch_bytes"]
                )
            return None

    def _beat(self) -> None:
        while self._end is None:
            try:
                self._hello()
            except UserError:
                return  # `send` meets the same error and raises it
            if self._closed.wait(self._trainer.heartbeat if self._trainer else _RETRY_PAUSE):
                return

    def _await_trainer(self) -> None:
        started = time.monotonic()
        mentioned = False
        while self._trainer is None and self._end is None and (problem := self._hello()):
            waited = time.monotonic() - started
            if waited > self._connect_timeout or _UNTRUSTED.search(problem):
                raise UserError(
                    f"No trainer answered at {self._address} ({problem}). "
                    "Check that it runs, the address with its scheme, and with TLS the producer's tls_roots."
                )
            if waited > _HELLO_TIMEOUT and not mentioned:
                log.warning("Waiting for a trainer at %s (%s).", self._address, problem)
                mentioned = True
            time.sleep(_RETRY_PAUSE)

    def _deliver(self, sequence: int, metadata: bytes, data: pa.Buffer) -> None:
        self._await_trainer()
        # After a request with no reply, only that rank can say whether it has the batch. A new trainer knows
        # from its journal.
        doubted: _Trainer | None = None
        give_up_at: float | None = None
        while (trainer := self._trainer) and (self._end is None or doubted is trainer):
            try:
                check_size(len(metadata) + len(data), trainer.max_batch_bytes)
            except UserError as error:
                raise BatchRefused(str(error)) from None
            rank = trainer.ranks[trainer.turn]
            header = {"run": trainer.run, "producer": self.id, "sequence": sequence, "metadata": len(metadata)}
            try:
                reply = rank.call("send", pack(header, metadata, data), self._request_timeout)
                if reply["status"] == "stale":
                    raise Unreachable("another trainer listens there now")
            except Unreachable as error:
                if self._end is not None:
                    break
                doubted, give_up_at = trainer, give_up_at or time.monotonic() + self._retry_timeout
                if time.monotonic() > give_up_at:
                    raise StreamLost(f"The trainer at {rank.address} no longer answers ({error}).") from None
                time.sleep(_RETRY_PAUSE)
                self._hello()
                continue
            give_up_at = None
            if reply["status"] == "refused":
                raise BatchRefused(reply["reason"])
            if reply["status"] == "closed":
                self._end = reply["reason"]
                break
            if reply["status"] == "queued" or doubted is not trainer:
                trainer.turn = (trainer.turn + 1) % len(trainer.ranks)
            if reply["status"] == "queued":
                return
            if self._closed.is_set():
                raise StreamClosed("This producer was closed while the batch waited for room.")
        raise StreamClosed(f"The stream at {self._address} is closed: {self._end}.")

    def _leave(self, failed: bool, patient: bool) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        atexit.unregister(self._close_at_exit)
        self._heart.join()
        with self._sending:
            if patient and not self._sequence:
                self._await_trainer()
            for _ in range(3):
                try:
                    self._first.call("leave", pack({"producer": self.id, "failed": failed}), _HELLO_TIMEOUT)
                    return
                except (Unreachable, UserError):
                    time.sleep(_RETRY_PAUSE)  # if it never hears, the trainer notices the missing heartbeats


def _as_batch(rows: Any) -> pa.RecordBatch:
    if isinstance(rows, pa.RecordBatch):
        return rows
    pandas = sys.modules.get("pandas")
    try:
        if pandas and isinstance(rows, pandas.DataFrame):
            rows = pa.Table.from_pandas(rows, preserve_index=False, nthreads=1).replace_schema_metadata()
        elif not isinstance(rows, pa.Table):
            raise TypeError(f"it is a {type(rows).__name__}")
        batches = rows.combine_chunks().to_batches()
        if len(batches) > 1:
            raise ValueError("a column holds more than 2 GB")
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise BatchRefused(
            f"The batch cannot be sent ({error}). Pass an Arrow table, a record batch or a DataFrame of typed columns."
        ) from None
    return batches[0] if batches else pa.RecordBatch.from_pylist([], schema=rows.schema)
