"""The listening socket of a stream endpoint: where it binds, whom it lets in, and TLS."""

import hmac
import json
import logging
import os
import socket
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
from pyarrow import flight

from jagline.batches.stream.wire import Address, Connection, credential, read_pem
from jagline.configs.common.errors import UserError
from jagline.configs.stream import StreamConfig

log = logging.getLogger("jagline")

HOST_VARIABLE = "JAGLINE_STREAM_HOST"  # how producers reach this machine, where that cannot be worked out
_EVERY_INTERFACE = ("0.0.0.0", "::")

Handlers = Mapping[str, Callable[[pa.Buffer], dict[str, Any]]]


class _TokenCheck(flight.ServerMiddlewareFactory):
    def __init__(self, token: str) -> None:
        self._expected = credential(token).encode()

    def start_call(self, info: Any, headers: dict[str, list[str]]) -> None:
        presented = headers.get("authorization", [""])[0]
        if not hmac.compare_digest(presented.encode(), self._expected):
            raise flight.FlightUnauthenticatedError("The stream's token is missing or wrong.")


class _Actions(flight.FlightServerBase):
    def __init__(self, handlers: Handlers, location: str, **options: Any) -> None:
        self._handlers = handlers
        super().__init__(location, **options)

    def do_action(self, context: Any, action: flight.Action) -> list[bytes]:
        try:
            if action.type not in self._handlers:
                raise UserError("This endpoint has no such action. Give producers the address of the trainer's rank 0.")
            reply = self._handlers[action.type](action.body)
        except UserError as error:
            reply = {"error": str(error)}
        return [json.dumps(reply).encode()]


class Listener:
    """Serves `handlers` on one rank's address. `address` is the stream's, which is rank 0's."""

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
        bound = _own_address(address, config, rank)
        middleware = {"token": _TokenCheck(self._token)} if self._token else None
        try:
            self._server = _Actions(handlers, bound.location, tls_certificates=certificates, middleware=middleware)
        except (pa.ArrowException, OSError):
            also = ", and that data.stream.tls_key belongs to the certificate" if address.tls else ""
            raise UserError(
                f"Cannot listen on {bound}. Check that the host is this machine and the port is free{also}."
            ) from None
        host = socket.gethostname() if bound.host in _EVERY_INTERFACE else bound.host
        if not address.loopback:
            host = os.environ.get(HOST_VARIABLE) or host
        self.address = replace(bound, host=host, port=self._server.port)
        self._tls_name = config.tls_name or (host if address.host in _EVERY_INTERFACE else address.host)

    def connect(self, peer: Address) -> Connection:
        """A connection to another rank, which has the same token and certificate."""
        return Connection(peer, self._token, self._roots, self._tls_name)

    def close(self) -> None:
        self._server.shutdown()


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


def _own_address(address: Address, config: StreamConfig, rank: int) -> Address:
    if rank == 0:
        return address
    port = address.port + rank if config.consecutive_ports and address.port else 0
    if port > 65535:
        raise UserError(f"Rank {rank} would need port {port}. Give the stream a lower port than {address.port}.")
    if address.loopback or address.host in _EVERY_INTERFACE:
        return replace(address, port=port)
    try:
        # This rank may be on another machine. A datagram socket names the interface towards rank 0 and sends nothing.
        family, kind, _, _, target = socket.getaddrinfo(address.host, address.port or 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return replace(address, host=probe.getsockname()[0], port=port)
    except OSError as error:
        raise UserError(f"Rank {rank} has no route to {address} ({error}). Check the stream's host name.") from None
