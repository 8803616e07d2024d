"""Keeps a loaded model up to date with the folder that training publishes to.

That folder holds numbered entries. A base is a whole bundle, and a delta holds the changes since the entry before it.
"""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from jagline.configs.common.errors import StoreError, UserError
from jagline.configs.common.store_path import Location, StorePath
from jagline.trainer.bundles.bundle import MANIFEST, PUBLICATION, Bundle
from jagline.trainer.runs.sealed_folder import is_committed
from jagline.trainer.storage.locations import LocationLike
from jagline.trainer.storage.retries import without_retries

log = logging.getLogger("jagline")

ENTRY = re.compile(r"(\d+)-(base|delta)")


@dataclass(frozen=True, order=True)
class Entry:
    number: int
    is_base: bool
    path: Location


def entries(folder: Location) -> list[Entry]:
    """Returns the entries of a publication, oldest first. One that is still being uploaded is left out."""
    matches = [(ENTRY.fullmatch(path.name), path) for path in folder.iterdir()]
    published = sorted(Entry(int(match[1]), match[2] == "base", path) for match, path in matches if match)
    while published and not is_committed(published[-1].path, MANIFEST):
        published.pop()
    return published


def newest_base(path: LocationLike) -> Bundle:
    """Opens an exported bundle, or the newest base of a publication whose manifest can be read."""
    bundle = Bundle(path)
    if bundle.kind != PUBLICATION:
        return bundle
    problem = _nothing_published(bundle.path)
    for entry in reversed(entries(bundle.path)):
        if entry.is_base:
            try:
                return Bundle(entry.path)
            except UserError as error:
                problem = str(error)
    raise UserError(problem)


def _nothing_published(path: LocationLike) -> str:
    return f"Nothing is published in {path} yet. Wait for publish.every_steps steps."


class Updatable(Protocol):
    id: str

    def apply(self, path: Location) -> None: ...


Model = TypeVar("Model", bound=Updatable)


class Follower(Generic[Model]):
    """Loads a bundle or a publication, and applies a publication's updates on each `poll`.

    `model` is always the last model that loaded without error. An exported bundle is loaded only once, and `problem`
    says so if it is replaced on disk.
    """

    model: Model

    def __init__(self, path: LocationLike, load: Callable[[Bundle], Model]) -> None:
        bundle = Bundle(path)
        self.path = bundle.path
        self.live = bundle.kind == PUBLICATION
        self._load = load
        self.applied = 0
        self.refused = 0
        self.problem: str | None = None  # why the newest update is not in use
        self._entry_number = 0  # the last entry applied, or 0 for none
        self._store_is_down = False
        # For each refused entry: the state in which it was tried, and why it was refused.
        self._refusals: dict[Location, tuple[object, str]] = {}
        if not self.live:
            self.model = load(bundle)
            return
        self.poll()
        if not self._entry_number:
            raise UserError(self.problem or _nothing_published(bundle.path))

    def poll(self) -> None:
        """Moves to the newest base that loads, if there is a newer one, and then through its deltas in order.

        While an object store is down, it raises StoreError, and the model stays as it is.
        """
        if not self.live:
            return self._report(self._why_replaced())
        try:
            published = entries(self.path)
        except OSError as error:
            return self._report(f"Cannot read {self.path}: {error.strerror}.")
        if self._entry_number and not published:
            return self._report(f"{self.path} no longer holds the publication that is being served.")
        if self._entry_number and published and self._was_started_anew(published):
            self._entry_number = 0
        present = {entry.path for entry in published}
        self._refusals = {path: refusal for path, refusal in self._refusals.items() if path in present}
        problems = []
        for entry in reversed(published):
            if entry.is_base and entry.number > self._entry_number and (problem := self._try_entry(entry)):
                problems.append(problem)
        for entry in published:
            is_next_delta = self._entry_number and not entry.is_base and entry.number > self._entry_number
            if is_next_delta and (problem := self._try_entry(entry)):
                problems.append(problem)
                break  # the later deltas build on this one
        self.problem = next(iter(problems), None)

    def poll_through_outages(self) -> None:
        """Polls without retries, and records an outage of the store in `problem` instead of raising.

        It is for a server, which polls again soon anyway.
        """
        try:
            with without_retries():
                self.poll()
        except StoreError as error:
            if not self._store_is_down:
                log.warning("%s The model that is loaded goes on serving.", error)
            self.problem = str(error)
            self._store_is_down = True
        else:
            self._store_is_down = False

    def _why_replaced(self) -> str | None:
        """Returns why the exported bundle on disk is no longer the one that was loaded, or None if it still is."""
        try:
            if Bundle(self.path).manifest.get("id") == self.model.id:
                return None
        except UserError as error:
            return str(error)
        return f"{self.path} has been replaced. Start the server again to serve the new bundle."

    def _report(self, problem: str | None) -> None:
        if problem and problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem

    def _was_started_anew(self, published: list[Entry]) -> bool:
        """Returns whether the folder was emptied and filled again, so that its numbers belong to other entries now."""
        for entry in published:
            if entry.number == self._entry_number:
                with suppress(UserError):
                    return bool(Bundle(entry.path).manifest.get("id") != self.model.id)
        return published[-1].number < self._entry_number

    def _try_entry(self, entry: Entry) -> str | None:
        """Loads a base or applies a delta, and returns why it was refused, or None.

        A refused entry is tried again once its files change, as they do when a copy completes.
        """
        state = self._entry_number, _file_states(entry.path)
        if entry.path in self._refusals and self._refusals[entry.path][0] == state:
            return self._refusals[entry.path][1]
        try:
            if entry.is_base:
                self.model = self._load(Bundle(entry.path))
            else:
                self.model.apply(entry.path)
        except StoreError:  # an outage is not the entry's fault, so it must not be remembered as refused
            raise
        except Exception as error:  # whatever is wrong with an update, the last good model must go on serving
            problem = str(error) if isinstance(error, UserError) else f"{entry.path} cannot be loaded: {error!r}."
            self._refusals[entry.path] = state, problem
            self.refused += 1
            log.warning("Refused an update. %s", problem)
            return problem
        self._entry_number = entry.number
        self.applied += 1
        return None


class Unchanging(Follower[Model]):
    """Gives a model that was not loaded from a bundle the interface of a `Follower`. Polling does nothing."""

    def __init__(self, path: Location, model: Model) -> None:
        self.path = path
        self.model = model
        self.applied = 0
        self.refused = 0
        self.problem = None

    def poll(self) -> None:
        pass


def _file_states(folder: Location) -> object:
    """Returns a value that changes whenever a file under `folder` does."""
    if isinstance(folder, StorePath):
        return sorted(folder.store.list(folder.key, recursive=True))
    try:
        return sorted((file, file.stat().st_size, file.stat().st_ctime_ns) for file in folder.rglob("*"))
    except OSError:
        return None
