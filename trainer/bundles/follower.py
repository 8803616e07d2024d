"""Keeps a model up to date with the folder that training publishes to."""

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
    """Oldest first. In a store, the newest is left out while it is still being written."""
    matches = [(ENTRY.fullmatch(path.name), path) for path in folder.iterdir()]
    found = sorted(Entry(int(match[1]), match[2] == "base", path) for match, path in matches if match)
    while found and not is_committed(found[-1].path, MANIFEST):
        found.pop()
    return found


def newest_base(path: LocationLike) -> Bundle:
    """An exported bundle itself, or the newest base of a publication whose manifest can be read."""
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
    """`model` is the last good one. An exported bundle is loaded once, and `problem` tells if it has been replaced."""

    model: Model

    def __init__(self, path: LocationLike, load: Callable[[Bundle], Model]) -> None:
        bundle = Bundle(path)
        self.path = bundle.path
        self.live = bundle.kind == PUBLICATION
        self._load = load
        self.applied = self.refused = 0
        self.problem: str | None = None  # why the newest update is not in use
        self._number = 0
        self._is_cut_off = False
        self._refusals: dict[Location, tuple[object, str]] = {}
        if not self.live:
            self.model = load(bundle)
            return
        self.poll()
        if not self._number:
            raise UserError(self.problem or _nothing_published(bundle.path))

    def poll(self) -> None:
        """Moves to the newest base that loads, if there is a newer one, and then through its deltas in order.

        While a store is down it raises StoreError, and the model stays as it is.
        """
        if not self.live:
            return self._report(self._replacement())
        try:
            found = entries(self.path)
        except OSError as error:
            return self._report(f"Cannot read {self.path}: {error.strerror}.")
        if self._number and not found:
            return self._report(f"{self.path} no longer holds the publication that is being served.")
        if self._number and found and self._was_started_anew(found):
            self._number = 0
        present = {entry.path for entry in found}
        self._refusals = {path: refusal for path, refusal in self._refusals.items() if path in present}
        problems = []
        for entry in reversed(found):
            if entry.is_base and entry.number > self._number and (problem := self._take(entry)):
                problems.append(problem)
        for entry in found:
            if self._number and not entry.is_base and entry.number > self._number and (problem := self._take(entry)):
                problems.append(problem)
                break
        self.problem = next(iter(problems), None)

    def poll_through_outages(self) -> None:
        """For a server, which comes back soon anyway. An outage becomes the `problem`."""
        try:
            with without_retries():
                self.poll()
        except StoreError as error:
            if not self._is_cut_off:
                log.warning("%s The model that is loaded goes on serving.", error)
            self.problem = str(error)
            self._is_cut_off = True
        else:
            self._is_cut_off = False

    def _replacement(self) -> str | None:
        """Why the exported bundle on disk is not the one that was loaded, if it is not."""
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

    def _was_started_anew(self, found: list[Entry]) -> bool:
        """Whether the folder was emptied and filled again, so that its numbers no longer follow ours."""
        for entry in found:
            if entry.number == self._number:
                with suppress(UserError):
                    return bool(Bundle(entry.path).manifest.get("id") != self.model.id)
        return found[-1].number < self._number

    def _take(self, entry: Entry) -> str | None:
        """Why the entry is refused, if it is. It gets another try once its files change, as when a copy completes."""
        state = self._number, _file_states(entry.path)
        if entry.path in self._refusals and self._refusals[entry.path][0] == state:
            return self._refusals[entry.path][1]
        try:
            if entry.is_base:
                self.model = self._load(Bundle(entry.path))
            else:
                self.model.apply(entry.path)
        except StoreError:  # no fault of the entry's, which must get another try
            raise
        except Exception as error:  # whatever is wrong with an update, the last good model must go on serving
            problem = str(error) if isinstance(error, UserError) else f"{entry.path} cannot be loaded: {error!r}."
            self._refusals[entry.path] = state, problem
            self.refused += 1
            log.warning("Refused an update. %s", problem)
            return problem
        self._number = entry.number
        self.applied += 1
        return None


class Unchanging(Follower[Model]):
    """A model that was loaded from somewhere else than a bundle, and follows nothing."""

    def __init__(self, path: Location, model: Model) -> None:
        self.path = path
        self.model = model
        self.applied = 0
        self.refused = 0
        self.problem = None

    def poll(self) -> None:
        pass


def _file_states(folder: Location) -> object:
    if isinstance(folder, StorePath):
        return sorted(folder.store.list(folder.key, recursive=True))
    try:
        return sorted((file, file.stat().st_size, file.stat().st_ctime_ns) for file in folder.rglob("*"))
    except OSError:
        return None
