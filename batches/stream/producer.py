"""The producer's end of a Flight stream. It does not import torch."""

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
    """Raised by `StreamProducer.send` when the trainer has stopped consuming.

    This batch and all later ones are not sent.

    Example:
        ```python
        from jagline.batches import StreamClosed


        def send_all(producer, batches):
            try:
                for batch in batches:
                    producer.send(batch)
            except StreamClosed:
                print("The trainer needs no more rows.")
        ```
    """


class StreamLost(StreamClosed):
    """Raised by `StreamProducer.send` when the trainer no longer answers. It may or may not have queued the batch.

    Example:
        ```python
        from jagline.batches import StreamLost


        def send_or_keep(producer, batch, in_doubt):
            try:
                producer.send(batch)
            except StreamLost:
                in_doubt.append(batch)
                raise
        ```
    """


class BatchRefused(UserError):
    """Raised by `StreamProducer.send` when the trainer will not take this batch. Other batches can still be sent.

    Example:
        ```python
        from jagline.batches import BatchRefused


        def send_or_skip(producer, batch):
            try:
                producer.send(batch)
            except BatchRefused as error:
                print(f"Skipping a batch: {error}")
        ```
    """


@dataclass
class _Trainer:
    run: str
    ranks: list[Connection]
    # the rank that gets the next batch
    turn: int
    heartbeat: float
    max_batch_bytes: int


class StreamProducer:
    """Sends batches to a trainer's ranks in turn. A background thread finds the trainer and sends it heartbeats.

    Use it as a context manager, or call `close`, so that the trainer learns that this producer is done.

    Args:
        address: The address of the trainer's rank 0. By default it is read from `JAGLINE_STREAM`.
        token: The stream's secret. By default it is read from `JAGLINE_STREAM_TOKEN`.
        tls_roots: A PEM file of certificates to trust in place of the system's.
        connect_timeout: The seconds to wait for a trainer that is not up yet.
        retry_timeout: The seconds to wait for a trainer that has stopped answering, as when it restarts.
        request_timeout: The seconds to wait for one reply before the request is repeated.

    Raises:
        UserError: If the address is missing or malformed, or `tls_roots` cannot be used.

    Example:
        ```python
        import pyarrow.parquet as pq

        from jagline.batches import StreamProducer


        def produce(path):
            with StreamProducer("flight://127.0.0.1:8815") as producer:
                for rows in pq.ParquetFile(path).iter_batches(4096):
                    producer.send(rows)
        ```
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
        self._rank_zero = self._connect(self._address)
        self._trainer: _Trainer | None = None
        self._end_reason: str | None = None  # the trainer's reason for closing the stream
        self._sequence = 0
        self._pid = os.getpid()
        self._sending = threading.Lock()
        self._greeting = threading.Lock()
        self._closed = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._send_heartbeats, name="jagline-heartbeat", daemon=True)
        self._heartbeat_thread.start()
        atexit.register(self._close_at_exit)

    def send(self, rows: Any, metadata: bytes = b"") -> None:
        """Sends one batch, and returns once a rank has accepted it.

        While the trainer's queues are full, this blocks for any length of time. A batch with no rows and no metadata is
        not sent.

        Args:
            rows: An Arrow table, a record batch or a pandas DataFrame.
            metadata: Bytes that travel with the batch.

        Raises:
            BatchRefused: If the batch is too large, or its columns or values do not fit the model.
            StreamClosed: If the trainer has stopped consuming, or this producer is closed.
            StreamLost: If the trainer has not answered for `retry_timeout` seconds.
            UserError: If no trainer came up within `connect_timeout` seconds, or it refused the token.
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
        """Tells the trainer that this producer is done.

        If nothing was sent yet, it first waits for the trainer to come up.
        """
        self._leave(failed=False, wait_for_trainer=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._leave(failed=kind is not None and not issubclass(kind, StreamClosed), wait_for_trainer=kind is None)

    def _close_at_exit(self) -> None:
        if os.getpid() == self._pid:
            # Python sets `sys.last_value` when an exception ends the program.
            self._leave(failed=hasattr(sys, "last_value"), wait_for_trainer=False)

    def _connect(self, address: Address) -> Connection:
        # All ranks present one certificate, which names the host that the user gave.
        return Connection(address, self._token, self._roots, self._address.host)

    def _hello(self) -> str | None:
        """Sends one heartbeat, and takes in the trainer's state from the reply.

        Returns what went wrong, if anything.
        """
        with self._greeting:
            try:
                reply = self._rank_zero.call("hello", pack({"producer": self.id}), _HELLO_TIMEOUT)
            except Unreachable as error:
                return str(error)
            if reply["status"] == "starting":
                return "it listens, but has not opened the stream"
            if reply["status"] == "closed":
                self._end_reason = reply["reason"]
            elif self._trainer is None or self._trainer.run != reply["run"]:
                ranks = [self._rank_zero, *(self._connect(Address.parse(other)) for other in reply["ranks"][1:])]
                self._trainer = _Trainer(
                    reply["run"], ranks, reply["first_rank"], reply["heartbeat"], reply["max_batch_bytes"]
                )
            return None

    def _send_heartbeats(self) -> None:
        while self._end_reason is None:
            try:
                self._hello()
            except UserError:
                return  # `send` will meet the same error, and raise it.
            if self._closed.wait(self._trainer.heartbeat if self._trainer else _RETRY_PAUSE):
                return

    def _await_trainer(self) -> None:
        started = time.monotonic()
        mentioned = False
        while self._trainer is None and self._end_reason is None and (problem := self._hello()):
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
        # After a request gets no reply, only that rank knows whether it has the batch, so retries must go to the same
        # rank. A restarted trainer knows from its journal.
        may_have_batch: _Trainer | None = None
        give_up_at: float | None = None
        while (trainer := self._trainer) and (self._end_reason is None or may_have_batch is trainer):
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
                if self._end_reason is not None:
                    break
                may_have_batch = trainer
                give_up_at = give_up_at or time.monotonic() + self._retry_timeout
                if time.monotonic() > give_up_at:
                    raise StreamLost(f"The trainer at {rank.address} no longer answers ({error}).") from None
                time.sleep(_RETRY_PAUSE)
                self._hello()
                continue
            give_up_at = None
            if reply["status"] == "refused":
                raise BatchRefused(reply["reason"])
            if reply["status"] == "closed":
                self._end_reason = reply["reason"]
                break
            if reply["status"] == "queued" or may_have_batch is not trainer:
                trainer.turn = (trainer.turn + 1) % len(trainer.ranks)
            if reply["status"] == "queued":
                return
            if self._closed.is_set():
                raise StreamClosed("This producer was closed while the batch waited for room.")
        raise StreamClosed(f"The stream at {self._address} is closed: {self._end_reason}.")

    def _leave(self, failed: bool, wait_for_trainer: bool) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        atexit.unregister(self._close_at_exit)
        self._heartbeat_thread.join()
        with self._sending:
            if wait_for_trainer and not self._sequence:
                self._await_trainer()
            for _ in range(3):
                try:
                    self._rank_zero.call("leave", pack({"producer": self.id, "failed": failed}), _HELLO_TIMEOUT)
                    return
                except (Unreachable, UserError):
                    # If no attempt gets through, the trainer notices the missing heartbeats.
                    time.sleep(_RETRY_PAUSE)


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
