"""What producers and endpoints agree on: addresses, messages and the connection that carries them.

Every request is one Flight action. Its body is a 4-byte length, that much JSON, and for a batch the sender's metadata
followed by an Arrow IPC stream. Every reply is one JSON object.
"""

import ipaddress
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa
from pyarrow import flight

from jagline.configs.common.errors import UserError

VERSION = 1
ADDRESS_VARIABLE = "JAGLINE_STREAM"
TOKEN_VARIABLE = "JAGLINE_STREAM_TOKEN"

_SCHEMES = {"flight": False, "flight+tls": True}
_MAX_HEADER = 4096
_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class Unreachable(Exception):
    """No reply came, so the request may or may not have taken effect."""


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    tls: bool = False

    @classmethod
    def parse(cls, text: str) -> "Address":
        try:
            url = urlsplit(text)
            plain = url.path in ("", "/") and not (url.query or url.fragment or "@" in url.netloc)
            if url.scheme in _SCHEMES and url.hostname and url.port is not None and plain:
                return cls(url.hostname, url.port, _SCHEMES[url.scheme])
        except ValueError:
            pass
        raise UserError(f"{text!r} is not a stream address. Write flight://127.0.0.1:8815, or flight+tls://HOST:PORT.")

    @property
    def loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def location(self) -> str:
        return self._url("grpc+tls" if self.tls else "grpc+tcp")

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return self._url("flight+tls" if self.tls else "flight")

    def _url(self, scheme: str) -> str:
        return f"{scheme}://{self.authority}"


def read_pem(path: str | Path, option: str) -> bytes:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path} ({error.strerror}). Set {option} to a PEM file.") from None
    if b"-----BEGIN " not in content:
        raise UserError(f"{path} is not in PEM format. Set {option} to a PEM file.")
    return content


def credential(token: str) -> str:
    # The token is written in hexadecimal, because a header cannot carry every character.
    return "Bearer " + token.encode(errors="surrogateescape").hex()


def pack(header: dict[str, Any], *parts: bytes | pa.Buffer) -> bytes:
    text = json.dumps({"version": VERSION, **header}).encode()
    return b"".join([len(text).to_bytes(4, "little"), text, *parts])


def unpack(body: pa.Buffer, **fields: type) -> tuple[dict[str, Any], pa.Buffer]:
    """Returns a request's header and the bytes after it. The header must have `fields`, of these types."""
    length = int.from_bytes(body[:4].to_pybytes(), "little")
    try:
        header = json.loads(body[4 : 4 + length].to_pybytes()) if length <= min(_MAX_HEADER, len(body) - 4) else None
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise UserError("The request is malformed. Send batches with jagline's StreamProducer.")
    if header.get("version") != VERSION:
        raise UserError(
            f"The sender speaks stream version {header.get('version')!r} and the trainer {VERSION}. "
            "Install the same release of jagline on both."
        )
    for name, kind in fields.items():
        if type(header.get(name)) is not kind:
            raise UserError(f"The request has no valid {name!r}. Send batches with jagline's StreamProducer.")
    return header, body[4 + length :]


def write_batch(batch: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema, options=pa.ipc.IpcWriteOptions(use_threads=False)) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def read_batch(data: pa.Buffer) -> pa.RecordBatch:
    """Returns the single batch in `data`, after validating every offset, dictionary index and string."""
    with _reading_arrow() as options:
        reader = iter(pa.ipc.open_stream(data, options=options))
        batch = next(reader, None)
        if batch is None or next(reader, None) is not None:
            raise ValueError("a request holds exactly one record batch")
        return _checked(batch)


def read_batches(data: pa.Buffer) -> pa.RecordBatch:
    """Works like `read_batch`, for an IPC stream or file with any number of batches, which it concatenates."""
    with _reading_arrow() as options:
        open_reader = pa.ipc.open_file if data[:6] == b"ARROW1" else pa.ipc.open_stream
        table = open_reader(data, options=options).read_all()
        batches = [_checked(batch) for batch in table.to_batches() or [pa.RecordBatch.from_pylist([], table.schema)]]
        return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


@contextmanager
def _reading_arrow() -> Iterator[pa.ipc.IpcReadOptions]:
    try:
        yield pa.ipc.IpcReadOptions(use_threads=False, ensure_alignment=pa.ipc.Alignment.DataTypeSpecific)
    except (pa.ArrowException, OSError, ValueError, MemoryError) as error:
        raise UserError(f"The batch is not valid Arrow data ({error}). Check how the producer builds it.") from None


def _checked(batch: pa.RecordBatch) -> pa.RecordBatch:
    batch.validate(full=True)
    _ = batch.schema.names  # This raises unless the names are UTF-8.
    return batch


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise UserError(
            f"The batch has {size:,} bytes and the limit is {limit:,}. "
            "Send smaller batches, or raise data.stream.max_batch_bytes."
        )


class Connection:
    """Sends requests to one endpoint. It is thread-safe, and reconnects by itself."""

    def __init__(self, address: Address, token: str | None, roots: bytes | None, tls_name: str) -> None:
        self.address = address
        self._headers = [(b"authorization", credential(token).encode())] if token else []
        tls = {"tls_root_certs": roots, "override_hostname": tls_name} if address.tls else {}
        self._client = flight.FlightClient(address.location, generic_options=_CHANNEL_OPTIONS, **tls)

    def call(self, action: str, body: bytes, timeout: float) -> dict[str, Any]:
        options = flight.FlightCallOptions(timeout=timeout, headers=self._headers)
        try:
            (result,) = self._client.do_action(flight.Action(action, body), options)
            reply = json.loads(result.body.to_pybytes())
        except flight.FlightUnauthenticatedError:
            raise UserError(
                f"The trainer at {self.address} refused the token. Pass its token, or set {TOKEN_VARIABLE} to it."
            ) from None
        except (pa.ArrowException, OSError, ValueError) as error:
            raise Unreachable(str(error).partition(". gRPC client debug context")[0]) from None
        if "error" in reply:
            raise UserError(reply["error"])
        return reply
