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
    """Beyond loopback only if `guarded`: by a token, or by the user's word."""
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
    """Each connection is an open file, and the usual soft limit of 1,024 is far below the hard one."""
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


class _Uvicorn(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():  # asyncio has one number for the kernel's queue and for its own batches
            listener.listen(_BACKLOG)


class Server:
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
        self.service = Service(follower, limits, store, Access(bool(token), ipaddress.ip_address(host).is_loopback))
        self._state_problem: str | None = None
        self._prepared: str | None = None  # the ID of the latest model that has made a list
        if isinstance(follower.model, ItemModel):
            self._prepare(follower.model)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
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
        """`run` returns once the requests under way are answered."""
        self._uvicorn.should_exit = True

    def own_process(self) -> None:
        """For a process that does nothing else."""
        # uvicorn raises the signal again after its shutdown, and these handlers make that a normal end.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.stop)
        for name in ("uvicorn.error", "asyncio"):
            logging.getLogger(name).addFilter(LogBudget())
        gc.freeze()  # a full collection would walk all of torch in the middle of a request

    def run(self) -> None:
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
            if isinstance(model := follower.model, ItemModel):
                self._follow_items(model)

    def _prepare(self, model: ItemModel) -> None:
        self.service.state.items.bring_up_to_date(model)
        if self._prepared != model.id:
            self._prepared = model.id
            model.recommend(
                model.inventory.ids(np.arange(1)), 1
            )  # the first list builds indexes, which can take seconds

    def _follow_items(self, model: ItemModel) -> None:
        """For requests that never ask the state, and so that a new model catches up before a request has to wait."""
        problem = None
        try:
            self._prepare(model)
        except (StoreUnavailableError, UserError) as error:
            problem = str(error)
        if problem and not self._state_problem:
            log.warning("%s", problem)
        self._state_problem = problem
