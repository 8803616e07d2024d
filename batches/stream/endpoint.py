"""The trainer's end of a Flight stream. Each rank has one endpoint.

Only rank 0 receives heartbeats and decides when the stream ends, and it then tells the other ranks. Ranks therefore
cannot disagree about a producer, and a rank that happens to get no batches does not time out while the others are busy.
"""

import atexit
import logging
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import pyarrow as pa

from jagline.batches.stream.journal import Journal
from jagline.batches.stream.queue import BatchQueue, Reply, Roster, StreamItem
from jagline.batches.stream.server import HOST_VARIABLE, Listener
from jagline.batches.stream.wire import Address, Connection, Unreachable, check_size, pack, read_batch, unpack
from jagline.configs.common.errors import UserError
from jagline.configs.stream import StreamConfig

log = logging.getLogger("jagline")

Validate = Callable[[pa.RecordBatch, bytes], Any]

_FULL_QUEUE_SECONDS = 0.5  # A send waits this long at a full queue, and then its producer may try another rank.
_TICK_SECONDS = 0.1
_PEER_TIMEOUT = 10.0


class StreamEndpoint:
    """Receives batches for one rank. It starts to listen at once, but producers wait until `announce`.

    Every rank passes the same `address`, the stream's; `self.address` is where this rank listens. `validate(batch,
    metadata)` runs on the server's threads, several at a time. Its result becomes the item's payload, and if it raises,
    the batch is refused.
    """

    def __init__(
        self, address: str, config: StreamConfig | None = None, rank: int = 0, validate: Validate | None = None
    ) -> None:
        self.validate = validate
        config = config or StreamConfig()
        self._config = config
        self._rank = rank
        self._journal: Journal | None = None
        self._queue = BatchQueue(config.queue_batches, config.queue_bytes)
        self._roster = Roster(config.producers, config.producer_timeout)
        self._heartbeat = min(1.0, config.producer_timeout / 5)
        self._run_id = uuid.uuid4().hex  # This distinguishes this trainer from an earlier one at the same address.
        self._addresses: list[str] = []
        self._peers: list[Connection] = []
        self._told: set[str] = set()  # the producers that have been told that the stream has ended
        self._closed = False
        self._wake = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="jagline-stream", daemon=True)
        handlers = {"hello": self._on_hello, "leave": self._on_leave} if rank == 0 else {"sync": self._on_sync}
        self._listener = Listener(Address.parse(address), config, rank, {"send": self._on_send, **handlers})
        self.address = str(self._listener.address)
        atexit.register(self.close)

    def store_in(self, journal: Journal, sequences: Mapping[str, int]) -> None:
        """Makes the endpoint write each batch to `journal` before it acknowledges it. Call it before `announce`.

        `sequences` has each producer's latest batch that is already stored, so that a repeat is not queued again.
        """
        self._journal = journal
        self._queue.remember(sequences)

    def announce(self, addresses: Sequence[str]) -> None:
        """Opens the stream, given every rank's `address` in rank order. Only rank 0 has anything to do."""
        if list(addresses[self._rank : self._rank + 1]) != [self.address] or self._addresses:
            raise ValueError("Call announce once, with every rank's address in rank order.")
        if self._rank:
            return
        self._peers = [self._listener.connect(Address.parse(address)) for address in addresses[1:]]
        for rank, peer in enumerate(self._peers, 1):
            try:
                peer.call("sync", pack({"run": self._run_id, "end": ""}), _PEER_TIMEOUT)
            except Unreachable as error:
                raise UserError(
                    f"Rank 0 cannot reach the stream endpoint of rank {rank} at {peer.address} ({error}). Check the "
                    f"firewall, {HOST_VARIABLE} on that machine, and with TLS data.stream.tls_roots and tls_name."
                ) from None
        self._queue.mark_active()
        self._addresses = list(addresses)
        self._watcher.start()

    def take(self, timeout: float | None = None) -> StreamItem | None:
        """Returns the oldest queued batch.

        It returns None after `timeout` seconds, or at once if the stream has ended.
        """
        return self._queue.take(timeout)

    @property
    def ended(self) -> bool:
        """Whether the queue is empty and will stay so. This becomes true at slightly different times on each rank."""
        return self._queue.ended

    @property
    def reason(self) -> str | None:
        """Why no more batches are accepted, or None while they are."""
        return self._queue.reason

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def counters(self) -> dict[str, int]:
        """This rank's acknowledged "batches", "rows" and "bytes", and its "refused" batches and answered "retries"."""
        return dict(self._queue.counters)

    @property
    def producers(self) -> dict[str, str]:
        """On rank 0, each producer's state: "alive", "closed" or "died"."""
        return self._roster.states()

    def stop(self, reason: str = "the trainer stopped consuming") -> None:
        """Stops accepting batches, on every rank if this is rank 0. Queued batches can still be taken."""
        self._queue.seal(reason)
        self._wake.set()

    def close(self) -> None:
        """Stops the stream, gives live producers a moment to learn of that, and frees the port."""
        if self._closed:
            return
        self.stop()
        self._closed = True
        atexit.unregister(self.close)
        self._wake.set()
        if self._watcher.is_alive():
            self._watcher.join()
        deadline = time.monotonic() + 3 * self._heartbeat
        while time.monotonic() < deadline and any(
            state == "alive" and producer not in self._told for producer, state in self.producers.items()
        ):
            time.sleep(0.01)
        self._listener.close()
        if self.queued and self._journal is None:
            log.info("Rank %d closed its stream with %d acknowledged batches not taken.", self._rank, self.queued)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _on_send(self, body: pa.Buffer) -> Reply:
        header, rest = unpack(body, run=str, producer=str, sequence=int, metadata=int)
        producer = header["producer"]
        sequence = header["sequence"]
        metadata_bytes = header["metadata"]
        if header["run"] != self._run_id:
            return {"status": "stale"}
        if reply := self._queue.known_reply(producer, sequence):
            return reply
        try:
            check_size(len(rest), self._config.max_batch_bytes)
            if not 0 <= metadata_bytes <= len(rest):
                raise UserError("The batch is cut short. Send batches with jagline's StreamProducer.")
            metadata = rest[:metadata_bytes].to_pybytes()
            batch = read_batch(rest[metadata_bytes:])
            self._queue.mark_active()
            # A batch can be larger than it was on the wire, if it was compressed or has columns that need no buffer.
            size = max(len(rest), batch.get_total_buffer_size(), batch.num_rows)
            check_size(size, self._config.max_batch_bytes)
            validate = self.validate
            payload = validate(batch, metadata) if validate else None
        except UserError as error:
            return self._queue.refuse(producer, sequence, str(error))
        except Exception as error:
            log.debug("Checking a batch failed.", exc_info=True)
            return self._queue.refuse(producer, sequence, f"The trainer could not decode the batch: {error!r}")
        item = StreamItem(batch, metadata, producer, sequence, payload)
        journal = self._journal
        return self._queue.offer(
            item, size, _FULL_QUEUE_SECONDS, lambda: journal.append(item, rest[metadata_bytes:]) if journal else None
        )

    def _on_hello(self, body: pa.Buffer) -> Reply:
        producer = unpack(body, producer=str)[0]["producer"]
        if reason := self.reason:
            self._told.add(producer)
            return {"status": "closed", "reason": reason}
        if not self._addresses:
            return {"status": "starting"}
        return {
            "status": "open",
            "run": self._run_id,
            "ranks": self._addresses,
            "first_rank": (self._roster.heard(producer) - 1) % len(self._addresses),
            "heartbeat": self._heartbeat,
            "max_batch_bytes": self._config.max_batch_bytes,
        }

    def _on_leave(self, body: pa.Buffer) -> Reply:
        header, _ = unpack(body, producer=str, failed=bool)
        self._roster.leave(header["producer"], header["failed"])
        self._wake.set()
        return {}

    def _on_sync(self, body: pa.Buffer) -> Reply:
        header, _ = unpack(body, run=str, end=str)
        self._run_id = header["run"]
        if header["end"]:
            self._queue.seal(header["end"])
        return {"idle": self._queue.idle_seconds()}

    def _watch(self) -> None:
        """Runs on rank 0: waits until the stream should end, and then tells the other ranks."""
        checked_at = time.monotonic()
        while self.reason is None:
            self._pause()
            now = time.monotonic()
            # If this process was paused, it could receive no heartbeats, so that time does not count against producers.
            self._roster.age(min(now - checked_at, 2 * _TICK_SECONDS))
            checked_at = now
            if reason := self._roster.end_reason() or self._idle_reason():
                self._queue.seal(reason)
        untold = self._peers
        while True:
            untold = [peer for peer in untold if self._sync(peer) is None]
            if not untold or self._closed:
                return
            self._pause()

    def _pause(self) -> None:
        self._wake.wait(_TICK_SECONDS)
        self._wake.clear()

    def _idle_reason(self) -> str | None:
        limit = self._config.idle_timeout
        if limit is None or self._queue.idle_seconds() < limit:
            return None
        if any((reply := self._sync(peer)) and reply["idle"] < limit for peer in self._peers):
            return None
        return f"no batch came for {limit:g} s (data.stream.idle_timeout)"

    def _sync(self, peer: Connection) -> Reply | None:
        try:
            return peer.call("sync", pack({"run": self._run_id, "end": self.reason or ""}), _PEER_TIMEOUT)
        except (Unreachable, UserError):
            return None
