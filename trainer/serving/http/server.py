"""Runs the HTTP interface under uvicorn, and watches for updates beside it."""

import gc
import ipaddress
import logging
import resource
import signal
import socket
import threading
from contextlib import suppress

import numpy as np
import uvicorn

from jagline.configs.common.errors import UserError
from jagline.trainer.bundles.follower import Follower
from jagline.trainer.bundles.model import LoadedModel
from jagline.trainer.retrieval.model import ItemModel
from jagline.trainer.serving.http.access import TOKEN_VARIABLE, Access
from jagline.trainer.serving.http.app import Service, build_app
from jagline.trainer.serving.http.connections import ACCEPTED_AT_ONCE, LogBudget, guarded_protocol
from jagline.trainer.serving.http.limits import Limits
from jagline.trainer.serving.state.store import Store, StoreUnavailableError

log = logging.getLogger("jagline")

_SHUTDOWN_SECONDS = 30
_BACKLOG = 2048


def listen(host: str, port: int, guarded: bool) -> socket.socket:
    """Returns a bound socket. An address beyond loopback must be `guarded`, by a token or by `--no-token`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (guarded or ipaddress.ip_address(address[0]).is_loopback):
            raise UserError(
                f"Other machines could reach --host {host}. Set {TOKEN_VARIABLE} to a secret that clients must send, "
                "or pass --no-token."
            )
        # With the protocol named, asyncio turns off Nagle's algorithm, which would hold each answer for 40 ms.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot listen on {host}, port {port}: {reason}. Choose another --host or --port.") from None
    return listener


def allow_more_files() -> None:
    """Raises the limit on open files to the hard limit. Each connection is a file, and the usual 1,024 are few."""
    with suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


class _Uvicorn(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio uses `backlog` both for the kernel's queue and for how many connections it accepts at once. The
        # second must be small, so the queue is made long again here.
        for listener in sockets or ():
            listener.listen(_BACKLOG)


class Server:
    """Serves a follower's model on a bound socket, and takes new models and changes to items as they appear."""

    def __init__(
        self,
        follower: Follower[LoadedModel],
        listener: socket.socket,
        limits: Limits,
        token: str | None,
        poll_seconds: float,
        store: Store | None = None,
    ) -> None:
        self._listener = listener
        self._poll_seconds = poll_seconds
        self._stopped = threading.Event()
        host, port = listener.getsockname()[:2]
        access = Access(has_token=bool(token), on_loopback=ipaddress.ip_address(host).is_loopback)
        self.service = Service(follower, limits, store, access)
        self._state_problem: str | None = None
        self._prepared: str | None = None  # the ID of the latest model that has made a list
        if isinstance(follower.model, ItemModel):
            self._prepare(follower.model)
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        config = uvicorn.Config(
            build_app(self.service, token),
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            ws="none",
            http=guarded_protocol(limits),
            backlog=ACCEPTED_AT_ONCE,
            timeout_keep_alive=limits.keep_alive_seconds,  # type: ignore[arg-type]
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        self._uvicorn = _Uvicorn(config)
        listener.listen(_BACKLOG)

    def stop(self, *_: object) -> None:
        """Makes `run` return, once the requests under way are answered."""
        self._uvicorn.should_exit = True

    def take_over_process(self) -> None:
        """Sets signal handlers, log filters and the garbage collector up for a process that only serves."""
        # uvicorn raises the signal again after its shutdown, and these handlers make that a normal end.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.stop)
        for name in ("uvicorn.error", "asyncio"):
            logging.getLogger(name).addFilter(LogBudget())
        gc.freeze()  # a full collection would walk all of torch in the middle of a request

    def run(self) -> None:
        """Serves until `stop` is called."""
        threading.Thread(target=self._watch, name="jagline-updates", daemon=True).start()
        try:
            self._uvicorn.run([self._listener])
        finally:
            self._stopped.set()
            self.service.close()

    def _watch(self) -> None:
        follower = self.service.follower
        while not self._stopped.wait(self._poll_seconds):
            applied = follower.applied
            follower.poll_through_outages()
            if follower.applied > applied:
                log.info("Now serving step %s.", f"{follower.model.step:,}")
            model = follower.model
            if isinstance(model, ItemModel):
                self._follow_items(model)

    def _prepare(self, model: ItemModel) -> None:
        """Gives the model the latest changes to items and, the first time, builds its indexes."""
        self.service.state.items.bring_up_to_date(model)
        if self._prepared != model.id:
            self._prepared = model.id
            # The first list builds indexes, which can take seconds.
            model.recommend(model.inventory.ids(np.arange(1)), top_k=1)

    def _follow_items(self, model: ItemModel) -> None:
        """Prepares the model in the background, and logs a failure once.

        Most requests never read the state, so they see changes to items only through this. It also lets a new model
        catch up before a request has to wait for it.
        """
        problem = None
        try:
            self._prepare(model)
        except (StoreUnavailableError, UserError) as error:
            problem = str(error)
        if problem and not self._state_problem:
            log.warning("%s", problem)
        self._state_problem = problem
