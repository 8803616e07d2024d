"""Keeps a second job out of a folder in an object store, which has no file locks.

The lease is the object `.lock`, which changes only by conditional writes. Its holder renews it in the background.
Another job may take it over once it has stayed unchanged for its whole duration. The clocks of two machines are never
compared. These leases have nothing to do with those of the data plan.
"""

import atexit
import json
import logging
import math
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, cast

from jagline.configs.common.errors import StoreError, UserError
from jagline.configs.common.store_path import Location, StorePath
from jagline.trainer.storage.retries import seconds_from, without_retries

if TYPE_CHECKING:
    from jagline.trainer.storage.store import ArrowStore, Versioned

log = logging.getLogger("jagline")

FORMAT = 1
LOCK = ".lock"
_LEASE_SECONDS = 60
_RENEWALS_PER_LEASE = 6
# The holder trusts its lease for this share of its duration. The rest leaves time for a request that is already on its
# way.
_TRUSTED_SHARE = 0.5


class Lease:
    def __init__(self, folder: StorePath) -> None:
        self.job = uuid.uuid4().hex
        self.is_lost = False
        self._folder = folder
        self._store = cast("ArrowStore", folder.store)
        self._key = (folder / LOCK).key
        self._seconds = seconds_from("JAGLINE_LEASE_SECONDS", _LEASE_SECONDS)
        self._version: Any = None
        self._trusted_until = -math.inf
        self._renewing = threading.RLock()
        self._released = threading.Event()

    def __call__(self) -> None:
        """Raises unless this job may write. If the last renewal is too long ago, it renews first."""
        if time.monotonic() > self._trusted_until:
            self._renew()
        if self.is_lost:
            raise lost(self._folder)

    def acquire(self, option: str) -> None:
        """Takes the lease. It waits for a dead job's lease to run out, and raises `UserError` if a live job renews it.

        `option` is the setting that named the folder, for messages.
        """
        while True:
            stored_lock = self._store.read_versioned(self._key)
            if stored_lock and not self._runs_out(stored_lock, option):
                continue
            self._version = stored_lock.version if stored_lock else None
            if self._write():
                break
        self._check_conditions_hold(option)
        threading.Thread(target=self._keep_renewing, name="jagline-lease", daemon=True).start()

    def release(self) -> None:
        """Lets the next job start at once. If the store is down, the lease runs out instead.

        The object is emptied and not deleted. MinIO lets any condition pass on a deleted object, so a job that was
        frozen could otherwise renew its old lease.
        """
        self._released.set()
        if not self._renewing.acquire(timeout=self._seconds / _RENEWALS_PER_LEASE):
            self.is_lost = True
            return
        try:
            with suppress(StoreError), without_retries():
                if not self.is_lost:
                    self._store.write_if(self._key, json.dumps({"format": FORMAT}).encode(), self._version)
        finally:
            self.is_lost = True
            self._renewing.release()

    def _runs_out(self, stored_lock: "Versioned", option: str) -> bool:
        """Waits out the lease, and returns True if it expired or False if it was released. Raises if it is renewed."""
        record = _parse_lock(stored_lock.content)
        holder = record.get("holder", "unknown")
        seconds = record.get("seconds", 0)
        deadline = time.monotonic() + seconds - stored_lock.age
        if seconds > stored_lock.age:
            log.info(
                "Waiting up to %.0f s to see whether %s still uses %s.", seconds - stored_lock.age, holder, self._folder
            )
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, seconds / _RENEWALS_PER_LEASE / 4))
            latest = self._store.read_versioned(self._key)
            if latest is None:
                return False
            if latest.version != stored_lock.version:
                if "job" not in _parse_lock(latest.content):
                    return False
                holder = _parse_lock(latest.content).get("holder", holder)
                raise UserError(f"Another job ({holder}) is using {self._folder}. Stop it, or choose another {option}.")
        return True

    def _check_conditions_hold(self, option: str) -> None:
        """Checks that the store refuses a write on an outdated version.

        Some servers accept a condition and ignore it.
        """
        replaced = self._version
        self._renew()
        if self._store.write_if(self._key, self._content(), replaced) is not None:
            self._store.delete([self._key])
            raise without_leases(self._folder, option)

    def _keep_renewing(self) -> None:
        while not self._released.wait(self._seconds / _RENEWALS_PER_LEASE) and not self.is_lost:
            with suppress(StoreError), without_retries():
                self._renew()

    def _renew(self) -> None:
        with self._renewing:
            self.is_lost = self.is_lost or not self._write()

    def _write(self) -> bool:
        """Writes the lock, and returns whether this job now holds the lease."""
        began = time.monotonic()
        while (version := self._store.write_if(self._key, self._content(), self._version)) is None:
            # The conflict may be with an earlier attempt of this job, whose answer was lost.
            stored_lock = self._store.read_versioned(self._key)
            if stored_lock is None or _parse_lock(stored_lock.content).get("job") != self.job:
                return False
            self._version = stored_lock.version
        self._version = version
        self._trusted_until = began + _TRUSTED_SHARE * self._seconds
        return True

    def _content(self) -> bytes:
        """Returns the lock's content. It differs every time, since a store may derive the version from the content."""
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        record = {"format": FORMAT, "job": self.job, "holder": holder, "seconds": self._seconds}
        return json.dumps(record | {"renewal": uuid.uuid4().hex}).encode()


@contextmanager
def leased(folder: StorePath, option: str) -> Iterator[None]:
    """Holds the lease on `folder`. Meanwhile each write of this process below that folder first checks it."""
    if not cast("ArrowStore", folder.store).has_conditional_writes:
        raise without_leases(folder, option)
    lease = Lease(folder)
    lease.acquire(option)
    atexit.register(lease.release)  # If another rank fails, this process exits without leaving the block.
    with _guarded(folder, lease):
        try:
            yield
        finally:
            atexit.unregister(lease.release)
            lease.release()


@contextmanager
def following(folder: StorePath, job: str) -> Iterator[None]:
    """Makes each write below `folder` first check that `job` still holds the lease.

    It is for that job's other ranks.
    """
    trusted_until = -math.inf

    def check() -> None:
        nonlocal trusted_until
        began = time.monotonic()
        if began > trusted_until:
            stored_lock = cast("ArrowStore", folder.store).read_versioned((folder / LOCK).key)
            if stored_lock is None or _parse_lock(stored_lock.content).get("job") != job:
                raise lost(folder)
            trusted_until = began + _parse_lock(stored_lock.content)["seconds"] / _RENEWALS_PER_LEASE / 10

    with _guarded(folder, check):
        yield


def is_leased(folder: StorePath) -> bool:
    """Returns whether some job has taken the lease and has not released it."""
    with suppress(FileNotFoundError):
        return "job" in _parse_lock((folder / LOCK).read_bytes())
    return False


def lease_on(path: Location) -> Lease | None:
    """Returns the lease that this process holds on `path` or on a folder above it, if any."""
    if not isinstance(path, StorePath):
        return None
    guards = (cast("ArrowStore", path.store).guards.get(folder.key) for folder in (path, *path.parents))
    return next((guard for guard in guards if isinstance(guard, Lease)), None)


def lost(folder: Location) -> StoreError:
    return StoreError(f"This job has lost its lease on {folder} to another, so it writes no more there.")


def without_leases(folder: StorePath, option: str) -> UserError:
    return UserError(
        f"Cannot lock {folder}: its store has no conditional writes, which keep two jobs out of one folder. Choose "
        f"another {option}, or set JAGLINE_NO_LOCK=1 and see to it yourself that only one job runs."
    )


@contextmanager
def _guarded(folder: StorePath, guard: Callable[[], None]) -> Iterator[None]:
    store = cast("ArrowStore", folder.store)
    store.guards[folder.key] = guard
    try:
        yield
    except BaseException:
        # Threads of the failed job may still write, so the store keeps its guard and is not handed out again.
        store.is_retired = len(store.guards) == 1
        raise
    finally:
        if not store.is_retired:
            del store.guards[folder.key]


def _parse_lock(content: bytes) -> dict[str, Any]:
    """Returns the lock's fields. There are none in the `.lock` of a folder that was copied from a disk."""
    with suppress(ValueError, TypeError):
        return dict(json.loads(content))
    return {}
