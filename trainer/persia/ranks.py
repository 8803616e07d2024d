"""How ranks whose loops belong to a user's script still make the same collective calls.

Training is joint: before each lookup and each backward the ranks vote, and those with nothing to do take part
empty-handed. Anything else is an RPC: one rank posts it, and a thread on every rank runs it, whatever that rank's
script is doing. A rank never votes while its own RPC is open, so the two kinds cannot cross.
"""

import json
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from enum import IntEnum
from typing import Any, cast

import torch
import torch.distributed as dist

from jagline.configs.common.errors import UserError
from jagline.trainer.persia import env
from jagline.trainer.runtime.distributed import World
from jagline.trainer.runtime.rendezvous import PATIENCE, attempt_prefix, start_process_group

log = logging.getLogger("jagline")

_LAST_WORDS = timedelta(seconds=5)
DEFAULT_PORT = 23456


class Collective(IntEnum):
    """What a rank wants next. The lowest collective of a vote is served, and the other ranks vote again."""

    FAILED = 0
    BACKWARD = 1
    LOOK_UP = 2
    END_PASS = 3
    MEET = 4
    LEAVE = 5


def join(backend: str = "gloo", address: str | None = None, port: int = DEFAULT_PORT, file: str | None = None) -> None:
    """Starts the default process group unless it is up. A launcher's MASTER_ADDR comes before `address`."""
    if dist.is_initialized():
        return
    rank = env.get_rank()
    size = env.get_world_size()
    if os.environ.get("MASTER_ADDR"):
        address = os.environ["MASTER_ADDR"]
        port = int(os.environ.get("MASTER_PORT") or port)
    local = size == env.number("LOCAL_WORLD_SIZE", 1) or (not file and address in (None, "127.0.0.1", "localhost"))
    store: Any = None
    if size > 1:
        host = f"[{address}]" if ":" in (address or "") else address or "127.0.0.1"
        store = dist.FileStore(file, size) if file else next(dist.rendezvous(f"tcp://{host}:{port}", rank, size))[0]
        store = dist.PrefixStore(attempt_prefix(store, rank, size), store)
    start_process_group(backend, store, rank, size, local)


class Ranks:
    """`run(rpc, asker, private)` does an RPC; `private` is None on every rank but the one that asked."""

    def __init__(self, run: Callable[[dict[str, Any], int, Any], Any]) -> None:
        join()
        rank = dist.get_rank()
        size = dist.get_world_size()
        alone = size == 1 and dist.get_backend() == "gloo"
        group: Any = dist.group.WORLD if alone else dist.new_group(timeout=PATIENCE, backend="gloo")
        self.world = World(rank, size, size, torch.device("cpu"), 1, group)
        self.turn = threading.RLock()  # held by a caller from its vote to the end of the joint work, or for an RPC
        self.tables = threading.RLock()  # held while the tables or `world` are in use
        self.failed = False
        self._run = run
        self._closed = False
        self._asked: tuple[Any, Future[Any]] = (None, Future())
        self._broken: BaseException | None = None
        self._cursor = 1
        if size > 1:
            self._votes: Any = dist.new_group(timeout=PATIENCE, backend="gloo")
            self._store = cast(Any, dist.PrefixStore("rpc", group.get_group_store()))
            self._thread = threading.Thread(
                target=self._serve, args=(self._store.clone(),), name="jagline-rpc", daemon=True
            )
            self._thread.start()

    def vote(self, collective: Collective, note: int = 0) -> tuple[list[Collective], list[int]]:
        """Every rank's collective and note."""
        if self.world.size == 1:
            return [collective], [note]
        ballots = self._ballot(collective, note)
        dist.all_reduce(ballots, group=self._votes)
        collectives = list(map(Collective, ballots[0].tolist()))
        for bad, what in ((Collective.FAILED, "has failed"), (Collective.LEAVE, "has ended")):
            if bad in collectives and collective != Collective.LEAVE:
                self.failed = True
                raise RuntimeError(f"Rank {collectives.index(bad)} {what}, so training cannot go on.")
        return collectives, ballots[1].tolist()

    def everywhere(self, holds: bool) -> bool:
        return not self.world.sum(torch.tensor([int(not holds)]))

    def give_up(self) -> None:
        """Makes the other ranks' next vote raise: with this rank's number if it comes soon, else with a lost peer."""
        if self.world.size > 1 and not self.failed:
            self.failed = True
            # A collective left open would keep this process from ending.
            options = dist.AllreduceOptions()
            options.timeout = _LAST_WORDS
            with suppress(RuntimeError, ValueError):
                self._votes.allreduce([self._ballot(Collective.FAILED, 0)], options).wait()

    def ask(self, rpc: dict[str, Any], private: Any = None) -> Any:
        """Has every rank run `rpc`, and returns this rank's result."""
        with self.turn:
            if self.world.size == 1:
                with self.tables:
                    return self._run(rpc, 0, private)
            answer: Future[Any] = Future()
            self._asked = (private, answer)
            if self._closed or self._broken:
                raise RuntimeError("The ranks have parted, so the tables cannot be reached.") from self._broken
            number = self._store.add("posted", 1)
            ranks = range(self.world.size)
            message = json.dumps([self.world.rank, rpc])
            self._store.multi_set([f"{number}/{rank}" for rank in ranks], [message for _ in ranks])
            return answer.result()

    def close(self, wait: bool) -> None:
        """With `wait`, first goes on serving RPCs until every rank has come here."""
        if self.world.size == 1 or self._closed:
            return
        self._closed = True
        wait = wait and not self.failed and dist.is_initialized()
        with suppress(RuntimeError, ValueError):
            wait = wait and set(self.vote(Collective.LEAVE)[0]) == {Collective.LEAVE}
        with suppress(RuntimeError, ValueError):
            self._store.set(f"{self._cursor}/{self.world.rank}", "null")
            self._thread.join(5)
            if wait:  # rank 0 may host the store
                dist.barrier(self._votes)

    def _ballot(self, collective: Collective, note: int) -> torch.Tensor:
        ballots = torch.zeros(2, self.world.size, dtype=torch.int64)
        ballots[:, self.world.rank] = torch.tensor([collective, note])
        return ballots

    def _serve(self, store: Any) -> None:
        try:
            store.set_timeout(timedelta(days=365))
            while message := json.loads(store.get(key := f"{self._cursor}/{self.world.rank}")):
                self._cursor += 1
                store.delete_key(key)
                asker, rpc = message
                private, answer = self._asked if asker == self.world.rank else (None, Future())
                try:
                    with self.tables:
                        result = self._run(rpc, asker, private)
                except UserError as error:  # raised on all ranks alike
                    answer.set_exception(error)
                except Exception:
                    log.exception("Rank %d can no longer serve its share of the tables.", self.world.rank)
                    raise
                else:
                    answer.set_result(result)
        except Exception as error:
            self._broken = error
            if not self._asked[1].done():
                self._asked[1].set_exception(error)


def agreed(world: World, work: Callable[[], Any]) -> list[Any]:
    """Every rank's JSON result of `work`. If it fails on one rank, all raise a UserError with its message."""
    try:
        outcome = [work(), None]
    except Exception as error:
        outcome = [None, str(error) if isinstance(error, UserError) else f"Rank {world.rank} failed: {error!r}."]
    outcomes = world.all_gather(outcome)
    for _, problem in outcomes:
        if problem is not None:
            raise UserError(problem)
    return [result for result, _ in outcomes]
