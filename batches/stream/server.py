"""The listening socket of a stream endpoint: where it binds, how it checks the token, and TLS."""

import hmac
import json
import logging
import os
import queue
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

import grpc
import pyarrow as pa
from pyarrow import flight

from jagline.batches.stream.wire import Address, Connection, credential, read_pem
from jagline.configs.common.errors import UserError
from jagline.configs.stream import StreamConfig

log = logging.getLogger("jagline")

# This names the host at which producers reach this machine, if that cannot be worked out.
HOST_VARIABLE = "JAGLINE_STREAM_HOST"
_EVERY_INTERFACE = ("0.0.0.0", "::")
_DO_ACTION = "/arrow.flight.protocol.FlightService/DoAction"
_HEADER_ROOM = 1 << 20  # A request may be this much larger than its batch.
_MOST_THREADS = 256
_CLOSING_SECONDS = 5.0

Handlers = Mapping[str, Callable[[pa.Buffer], dict[str, Any]]]


class _Actions(grpc.GenericRpcHandler):
    """Serves Flight's DoAction through grpcio.

    Arrow's own server would receive a whole request before checking the token.
    """

    def __init__(self, handlers: Handlers, token: str | None) -> None:
        self._handlers = handlers
        self._expected = credential(token).encode() if token else None

    def service(self, handler_call_details: Any) -> Any:
        # A streaming handler looks the same on the wire, but reads no request until `_serve` asks for it.
        return grpc.stream_stream_rpc_method_handler(self._serve) if handler_call_details.method == _DO_ACTION else None

    def _serve(self, requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
        presented = dict(context.invocation_metadata()).get("authorization", "")
        if self._expected and not hmac.compare_digest(presented.encode(), self._expected):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "The stream's token is missing or wrong.")
        try:
            action = flight.Action.deserialize(next(requests, b""))
            if action.type not in self._handlers:
                raise UserError("This endpoint has no such action. Give producers the address of the trainer's rank 0.")
            reply = self._handlers[action.type](action.body)
        except (UserError, pa.ArrowException, UnicodeError) as error:
            reply = {"error": str(error)}
        yield flight.Result(json.dumps(reply).encode()).serialize()


class _Threads(Executor):
    """A thread pool that keeps working while Python exits, which is when an endpoint may have to tell producers of the
    end.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._count = 0

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future:
        future: Future = Future()

        def call() -> None:
            try:
                future.set_result(function(*arguments, **options))
            except Exception as error:
                future.set_exception(error)

        self._calls.put(call)
        if not self._idle.acquire(blocking=False) and self._count < _MOST_THREADS:
            # No thread can start during the exit, so the call then waits for an existing one.
            with suppress(RuntimeError):
                threading.Thread(target=self._work, name="jagline-request", daemon=True).start()
                self._count += 1
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for _ in range(self._count):
            self._calls.put(None)

    def _work(self) -> None:
        while call := self._calls.get():
            call()
            self._idle.release()


class Listener:
    """Serves `handlers` for one rank. The argument `address` is the stream's, at which rank 0 listens."""

    def __init__(self, address: Address, config: StreamConfig, rank: int, handlers: Handlers) -> None:
        self._token = os.environ.get(config.token_variable) or None
        if not address.loopback and not self._token:
            raise UserError(
                f"Other machines could reach {address}, so it needs a token. Put a secret in the environment variable "
                f"{config.token_variable} for the trainer and its producers, or listen on flight://127.0.0.1."
            )
        certificates = _certificates(address, config)
        self._roots = certificates[0][0] if certificates else None
        if config.tls_roots:
            self._roots = read_pem(config.tls_roots, "data.stream.tls_roots")
        if not address.loopback and not address.tls and rank == 0:
            log.warning("The stream's token and rows travel unencrypted. Use flight+tls:// on an untrusted network.")
        bound = _address_of_rank(address, config, rank)
        self._threads = _Threads()
        options = {"grpc.so_reuseport": 0, "grpc.max_receive_message_length": config.max_batch_bytes + _HEADER_ROOM}
        self._server = grpc.server(self._threads, [_Actions(handlers, self._token)], options=[*options.items()])
        try:
            if certificates:
                credentials = grpc.ssl_server_credentials([(key, chain) for chain, key in certificates])
                port = self._server.add_secure_port(bound.authority, credentials)
            else:
                port = self._server.add_insecure_port(bound.authority)
        except RuntimeError:
            also = ", and that data.stream.tls_key belongs to the certificate" if address.tls else ""
            raise UserError(
                f"Cannot listen on {bound}. Check that the host is this machine and the port is free{also}."
            ) from None
        self._server.start()
        host = socket.gethostname() if bound.host in _EVERY_INTERFACE else bound.host
        if not address.loopback:
            host = os.environ.get(HOST_VARIABLE) or host
        self.address = replace(bound, host=host, port=port)
        self._tls_name = config.tls_name or (host if address.host in _EVERY_INTERFACE else address.host)

    def connect(self, peer: Address) -> Connection:
        """Returns a connection to another rank, which has the same token and certificate."""
        return Connection(peer, self._token, self._roots, self._tls_name)

    def close(self) -> None:
        self._server.stop(_CLOSING_SECONDS).wait()
        self._threads.shutdown()


def _certificates(address: Address, config: StreamConfig) -> list[tuple[bytes, bytes]]:
    if address.tls and config.tls_certificate and config.tls_key:
        certificate = read_pem(config.tls_certificate, "data.stream.tls_certificate")
        return [(certificate, read_pem(config.tls_key, "data.stream.tls_key"))]
    if address.tls or config.tls_certificate or config.tls_key:
        raise UserError(
            "TLS needs a flight+tls:// address, data.stream.tls_certificate and data.stream.tls_key. "
            "Give all three, or none."
        )
    return []


def _address_of_rank(address: Address, config: StreamConfig, rank: int) -> Address:
    if rank == 0:
        return address
    port = address.port + rank if config.consecutive_ports and address.port else 0
    if port > 65535:
        raise UserError(f"Rank {rank} would need port {port}. Give the stream a lower port than {address.port}.")
    if address.loopback or address.host in _EVERY_INTERFACE:
        return replace(address, port=port)
    try:
        # This rank may be on another machine. Connecting a datagram socket sends nothing, but reveals the interface
        # that leads to rank 0.
        family, kind, _, _, target = socket.getaddrinfo(address.host, address.port or 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return replace(address, host=probe.getsockname()[0], port=port)
    except OSError as error:
        raise UserError(f"Rank {rank} has no route to {address} ({error}). Check the stream's host name.") from None
