"""What PERSIA's servers kept between contexts: the tables and the stream's endpoint. Here each process has its own."""

import atexit
import logging
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from jagline.batches.stream.endpoint import StreamEndpoint
from jagline.batches.stream.wire import ADDRESS_VARIABLE
from jagline.configs.common.errors import UserError
from jagline.configs.stream import StreamConfig
from jagline.trainer.persia import env
from jagline.trainer.persia.contents import Contents
from jagline.trainer.persia.slots import Slots, config_paths
from jagline.trainer.runtime.environment import import_torchrec

if TYPE_CHECKING:
    from jagline.trainer.persia.tables import Keys, Lookup

log = logging.getLogger("jagline")

# Each of these raises if a process that `PersiaServiceCtx` started has failed.
health_checks: list[Callable[[], None]] = []
_current: "Session | None" = None
_creating = threading.RLock()


def current(rules: Any = None) -> "Session":
    """Returns the session for the configs that the environment names.

    With several ranks, all must make the first call.
    """
    global _current
    with _creating:
        if _current is None or _current.paths != config_paths():
            close()
            _current = Session(rules)
        return _current


def close(wait: bool = True) -> None:
    global _current
    with _creating:
        if _current is not None:
            ending = _current
            _current = None
            ending.close(wait)


class Session:
    def __init__(self, rules: Any) -> None:
        self.paths = config_paths()
        self.slots = Slots.read(*self.paths)
        import_torchrec()  # This import is late, since a process that only starts others may never need torch.
        from jagline.trainer.persia.ranks import Ranks
        from jagline.trainer.persia.tables import Rules, SlotTables

        self.endpoint: StreamEndpoint | None = None
        self._warned = False
        self._calls: dict[tuple[str, str], Counter[int]] = {}
        self._calls_version = 0
        self.ranks = Ranks(self._run)
        atexit.register(self._close_at_exit)
        with self.ranks.tables:
            self.tables = SlotTables(self.slots, self.ranks.world, rules or Rules())
            self.ranks.everywhere(True)  # No RPC may start before every rank has its tables.
        if self.slots.checkpoint:
            self.load(self.slots.checkpoint)

    def read(self, keys: "Keys") -> "Lookup":
        """Looks keys up without changing the tables."""
        lookup: Lookup = self.ranks.ask({"do": "read"}, keys)
        return lookup

    def warn_if_untrained(self) -> None:
        if not self.tables.lookups and not self._warned:
            self._warned = True
            log.warning(
                "This process has neither trained nor loaded tables, so every ID reads zeros. Load a checkpoint."
            )

    def dump(self, folder: str | Path) -> None:
        self.ranks.ask({"do": "dump", "folder": str(local_path(folder))})

    def load(self, folder: str | Path) -> None:
        self.ranks.ask({"do": "load", "folder": str(local_path(folder))})

    def sizes(self) -> list[int]:
        return list(self.ranks.ask({"do": "count"}))

    def clear(self) -> None:
        self.ranks.ask({"do": "clear"})

    def stream(self, queue_batches: int) -> StreamEndpoint:
        if self.endpoint is None:
            self.ranks.ask({"do": "listen", "queue_batches": queue_batches})
        assert self.endpoint is not None
        return self.endpoint

    def close(self, wait: bool) -> None:
        atexit.unregister(self._close_at_exit)
        self.ranks.close(wait)
        if self.endpoint is not None:
            self.endpoint.close()

    def _close_at_exit(self) -> None:
        self.close(wait=not hasattr(sys, "last_value"))

    def _run(self, rpc: dict[str, Any], asker: int, keys: "Keys | None") -> Any:
        match rpc["do"]:
            case "read":
                return self.tables.look_up(keys or {}, training=False)
            case "dump" | "load" | "clear":
                self._once(rpc["do"], rpc.get("folder", ""), asker)
            case "listen":
                self._listen(rpc["queue_batches"])
        # This also makes sure that every rank has run the RPC before the asker goes on.
        return self.ranks.world.all_gather(self.tables.size())

    def _once(self, action: str, folder: str, asker: int) -> None:
        """Dumps, loads or clears the tables. Between two steps, the same call from several ranks counts once.

        Otherwise a slow rank's dump could come after a fast rank's `clear_embeddings`, and empty the checkpoint.
        """
        from jagline.trainer.persia import checkpoint

        if self._calls_version != self.tables.version:
            self._calls = {}
            self._calls_version = self.tables.version
        calls = self._calls.setdefault((action, folder), Counter())
        # Only the rank that has asked most often is making a new call. The others are catching up.
        if calls[asker] == max(calls.values(), default=0):
            if action == "clear":
                self.tables.clear()
            elif action == "dump":
                checkpoint.dump(self.tables, Path(folder))
            else:
                checkpoint.load(self.tables, Path(folder))
        calls[asker] += 1

    def _listen(self, queue_batches: int) -> None:
        from jagline.trainer.persia.ranks import agreed

        if self.endpoint is not None:
            return
        world = self.ranks.world
        opened = []
        address, producers = agreed(world, lambda: _stream_settings() if world.is_rank_zero else None)[0]
        config = StreamConfig(
            producers=producers, idle_timeout=None, queue_batches=queue_batches, max_batch_bytes=1 << 30
        )

        def listen() -> str:
            opened.append(StreamEndpoint(address, config, world.rank, self._decode))
            return opened[0].address

        try:
            addresses = agreed(world, listen)
            agreed(world, lambda: opened[0].announce(addresses))
        except UserError:
            for endpoint in opened:
                endpoint.close()
            raise
        self.endpoint = opened[0]

    def _decode(self, batch: pa.RecordBatch, _: bytes) -> Contents:
        return self.slots.check(Contents.from_arrow(batch))


def local_path(path: str | Path) -> Path:
    if "://" in str(path):
        raise UserError(f"{path} is not a local path. Keep checkpoints on a disk that every rank has mounted.")
    return Path(path).absolute()


def _stream_settings() -> tuple[str, int | None]:
    address = os.environ.get(ADDRESS_VARIABLE)
    if not address:
        raise UserError(
            f"A StreamingDataset needs an address. Set {ADDRESS_VARIABLE}=flight://127.0.0.1:8815 for the trainer and "
            "its producers, or run inside ensure_persia_service."
        )
    return address, env.number(env.PRODUCERS_VARIABLE, 1) if os.environ.get(env.PRODUCERS_VARIABLE) else None
