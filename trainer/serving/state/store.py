"""The interface of a state's database. A store keeps bytes, and knows nothing of what they mean."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

FORMAT = 1

# Maps a user to each event's position in time and its record. A user with too many loses those of the lowest positions.
Records = Mapping[str, Sequence[tuple[float, bytes]]]


class StoreUnavailableError(OSError):
    """The database cannot be reached, read or written at present. Every write may be repeated."""


class Cell(NamedTuple):
    """One column of one item, with its value in JSON."""

    item: str
    column: str
    value: bytes


class Store(ABC):
    """Keeps users' records, items' cells and a few settings.

    A user's records are a set, so adding one again changes nothing. Threads and processes may share a store. Each write
    is atomic, and has been stored when it returns.
    """

    name: str  # for messages, without any password

    @abstractmethod
    def add(self, records: Records, limit: int, skip_erased: bool = False) -> int:
        """Adds the records, and trims each of their users to the newest `limit`. Returns how many records were new.

        With `skip_erased`, it leaves out the users who have ever been erased.
        """

    @abstractmethod
    def records(self, user: str) -> list[bytes]:
        """Returns the user's records, ordered by position and then by their bytes."""

    @abstractmethod
    def users(self) -> Iterator[tuple[str, list[bytes]]]:
        """Yields every user once, with that user's records."""

    @abstractmethod
    def erase(self, user: str) -> int:
        """Removes the user's records, and remembers the `digest` of the user. Returns how many there were."""

    @abstractmethod
    def put_cells(self, cells: Sequence[Cell]) -> None:
        """Stores cells. Each replaces the earlier one of its item and column, and gets the highest version so far."""

    @abstractmethod
    def cells_after(self, version: int, limit: int) -> tuple[list[Cell], int]:
        """Returns up to `limit` cells that are newer than `version`, oldest first, and the version of the last."""

    @abstractmethod
    def setting(self, name: str) -> str | None:
        """Returns a setting's value, or None if it has not been set."""

    @abstractmethod
    def set_once(self, name: str, value: str) -> str:
        """Sets a setting unless it is set already, and returns the value that it then has."""

    @abstractmethod
    def close(self) -> None:
        """Closes the connections."""


def digest(user: str) -> str:
    """Returns the hash that is kept of an erased user, so that loading an old log does not bring that user back."""
    return hashlib.sha256(user.encode()).hexdigest()
