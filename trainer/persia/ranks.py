"""Keeps the ranks' collective calls in step, although their loops belong to the user's script.

Training is joint. Before each lookup and each backward the ranks vote, and those without a batch take part with empty
inputs. Anything else is an RPC: one rank posts it, and a thread on every rank runs it, whatever that rank's script is
doing. A rank never votes while its own RPC is open, so the two kinds of call cannot interleave.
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
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist

from jagline.configs.common.errors import UserError
from jagline.trainer.persia import env
from jagline.trainer.runtime.distributed import World
from jagline.trainer.runtime.rendezvous import PATIENCE, attempt_prefix, start_process_group

log = logging.getLogger("jagline")

_FAILURE_VOTE_TIMEOUT = timedelta(seconds=5)
DEFAULT_PORT = 23456


class Collective(IntEnum):
    """What a rank wants to do next. The lowest value in a vote is carried out, and the other ranks then vote again."""

    FAILED = 0
    BACKWARD = 1
    LOOK_UP = 2
    END_PASS = 3
    MEET = 4
    LEAVE = 5


class Votes(NamedTuple):
    collectives: list[Collective]  # by rank
    notes: list[int]  # a number that each rank has sent along


def join(backend: str = "gloo", address: str | None = None, port: int = DEFAULT_PORT, file: str | None = None) -> None:
    """Starts the default process group, unless it is up. A launcher's MASTER_ADDR overrides `address`."""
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
    """Carries out votes and RPCs among the ranks.

    `run(rpc, asker, local_argument)` executes an RPC. `local_argument` is None on every rank but the one that asked.
    """

    def __init__(self, run: Callable[[dict[str, Any], int, Any], Any]) -> None:
        join()
        rank = dist.get_rank()
        size = dist.get_world_size()
        alone = size == 1 and dist.get_backend() == "gloo"
        group: Any = dist.group.WORLD if alone else dist.new_group(timeout=PATIENCE, backend="gloo")
        self.world = World(rank, size, size, torch.device("cpu"), 1, group)
        # A caller holds this from its vote to the end of the joint work, or during an RPC.
        self.turn = threading.RLock()
        self.tables = threading.RLock()  # This is held while the tables or `world` are in use.
        self.failed = False
        self._run = run
        self._closed = False
        self._open_request: tuple[Any, Future[Any]] = (None, Future())
        self._broken: BaseException | None = None
        self._next_rpc = 1
        if size > 1:
            self._votes: Any = dist.new_group(timeout=PATIENCE, backend="gloo")
            self._store = cast(Any, dist.PrefixStore("rpc", group.get_group_store()))
            self._thread = threading.Thread(
                target=self._serve, args=(self._store.clone(),), name="jagline-rpc", daemon=True
            )
            self._thread.start()

    def vote(self, collective: Collective, note: int = 0) -> Votes:
        """Exchanges every rank's collective and note. Raises if another rank has failed or ended."""
        if self.world.size == 1:
            return Votes([collective], [note])
        ballots = self._ballot(collective, note)
        dist.all_reduce(ballots, group=self._votes)
        collectives = list(map(Collective, ballots[0].tolist()))
        for bad, what in ((Collective.FAILED, "has failed"), (Collective.LEAVE, "has ended")):
            if bad in collectives and collective != Collective.LEAVE:
                self.failed = True
                raise RuntimeError(f"Rank {collectives.index(bad)} {what}, so training cannot go on.")
        return Votes(collectives, ballots[1].tolist())

    def everywhere(self, holds: bool) -> bool:
        """Returns whether `holds` is true on every rank. It also serves as a barrier."""
        return not self.world.sum(torch.tensor([int(not holds)]))

    def give_up(self) -> None:
        """Makes the other ranks' next vote raise.

        If it comes soon, it names this rank; later, it reports a lost peer.
        """
        if self.world.size > 1 and not self.failed:
            self.failed = True
            # Without a timeout, an open collective would keep this process from ending.
            options = dist.AllreduceOptions()
            options.timeout = _FAILURE_VOTE_TIMEOUT
            with suppress(RuntimeError, ValueError):
                self._votes.allreduce([self._ballot(Collective.FAILED, 0)], options).wait()

    def ask(self, rpc: dict[str, Any], local_argument: Any = None) -> Any:
        """Has every rank run `rpc`, and returns this rank's result."""
        with self.turn:
            if self.world.size == 1:
                with self.tables:
                    return self._run(rpc, 0, local_argument)
            answer: Future[Any] = Future()
            self._open_request = (local_argument, answer)
            if self._closed or self._broken:
                raise RuntimeError("The ranks have parted, so the tables cannot be reached.") from self._broken
            number = self._store.add("posted", 1)
            ranks = range(self.world.size)
            message = json.dumps([self.world.rank, rpc])
            self._store.multi_set([f"{number}/{rank}" for rank in ranks], [message for _ in ranks])
            return answer.result()

    def close(self, wait: bool) -> None:
        """Stops serving RPCs. With `wait`, it first goes on serving them until every rank has called this."""
        if self.world.size == 1 or self._closed:
            return
        self._closed = True
        wait = wait and not self.failed and dist.is_initialized()
        with suppress(RuntimeError, ValueError):
            wait = wait and set(self.vote(Collective.LEAVE).collectives) == {Collective.LEAVE}
        with suppress(RuntimeError, ValueError):
            self._store.set(f"{self._next_rpc}/{self.world.rank}", "null")
            self._thread.join(5)
            if wait:  # Rank 0 may host the store, so it must not leave first.
                dist.barrier(self._votes)

    def _ballot(self, collective: Collective, note: int) -> torch.Tensor:
        ballots = torch.zeros(2, self.world.size, dtype=torch.int64)
        ballots[:, self.world.rank] = torch.tensor([collective, note])
        return ballots

    def _serve(self, store: Any) -> None:
        try:
            store.set_timeout(timedelta(days=365))
            while True:
                key = f"{self._next_rpc}/{self.world.rank}"
                message = json.loads(store.get(key))
                if not message:  # `close` posts null.
                    return
                self._next_rpc += 1
                store.delete_key(key)
                asker, rpc = message
                local_argument, answer = self._open_request if asker == self.world.rank else (None, Future())
                try:
                    with self.tables:
                        result = self._run(rpc, asker, local_argument)
                except UserError as error:  # Such an error is raised on all ranks alike, so they stay in step.
                    answer.set_exception(error)
                except Exception:
                    log.exception("Rank %d can no longer serve its share of the tables.", self.world.rank)
                    raise
                else:
                    answer.set_result(result)
        except Exception as error:
            self._broken = error
            _, answer = self._open_request
            if not answer.done():
                answer.set_exception(error)


def agreed(world: World, work: Callable[[], Any]) -> list[Any]:
    """Runs `work` on every rank, and returns all their JSON results. If it fails on one, all raise its message."""
    try:
        outcome = [work(), None]
    except Exception as error:
        outcome = [None, str(error) if isinstance(error, UserError) else f"Rank {world.rank} failed: {error!r}."]
    outcomes = world.all_gather(outcome)
    for _, problem in outcomes:
        if problem is not None:
            raise UserError(problem)
    return [result for result, _ in outcomes]
