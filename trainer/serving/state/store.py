"""What the state asks of a database. A store keeps bytes, and knows nothing of what they mean."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

FORMAT = 1

# By user, each event's position and record. Where a user has too many, those of the lowest positions go.
Records = Mapping[str, Sequence[tuple[float, bytes]]]


class StoreUnavailableError(OSError):
    """The database cannot be reached, read or written at present. Every write may be repeated."""


class Cell(NamedTuple):
    """One column of one item, with its value in JSON."""

    item: str
    column: str
    value: bytes


class Store(ABC):
    """A user's records are a set, so adding one again changes nothing.

    Threads and processes may share a store. Each write is atomic, and has been stored when it returns.
    """

    name: str  # for messages, without any password

    @abstractmethod
    def add(self, records: Records, limit: int, skip_erased: bool = False) -> int:
        """Adds the records, and keeps `limit` for each of their users. Returns how many were new."""

    @abstractmethod
    def records(self, user: str) -> list[bytes]:
        """By position, and then by their bytes."""

    @abstractmethod
    def users(self) -> Iterator[tuple[str, list[bytes]]]:
        """Every user once, with that user's records."""

    @abstractmethod
    def erase(self, user: str) -> int:
        """Removes the user's records, and remembers the `digest` of the user. Returns how many there were."""

    @abstractmethod
    def put_cells(self, cells: Sequence[Cell]) -> None:
        """Each takes the place of its item's and column's earlier cell, and gets a higher version than all before."""

    @abstractmethod
    def cells_after(self, version: int, most: int) -> tuple[list[Cell], int]:
        """The `most` cells that follow `version`, oldest first, and the version of the last."""

    @abstractmethod
    def setting(self, name: str) -> str | None:
        """None if it has not been set."""

    @abstractmethod
    def settle(self, name: str, value: str) -> str:
        """Sets a setting unless it is set already. Returns the value that holds."""

    @abstractmethod
    def close(self) -> None:
        """Closes the connections."""


def digest(user: str) -> str:
    """What stays of an erased user, so that loading an old log does not bring that user back."""
    return hashlib.sha256(user.encode()).hexdigest()
