"""A path in an object store, with the methods of `pathlib.Path` that have a meaning there."""

import errno
import fnmatch
import io
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, Protocol

COPY_BYTES = 8 << 20


class ObjectInfo(NamedTuple):
    """Describes an object or a folder. A folder exists for as long as there is an object below it."""

    key: str
    is_file: bool
    st_size: int
    st_mtime: float


class Store(Protocol):
    """The operations of an object store.

    An object appears whole or not at all. A missing object raises FileNotFoundError, and any other fault StoreError.
    """

    uri: str  # the URI of its root, without credentials

    def info(self, key: str) -> ObjectInfo | None: ...
    def list(self, key: str, recursive: bool) -> Sequence[ObjectInfo]: ...
    def read(self, key: str) -> bytes: ...
    def open_for_reading(self, key: str) -> io.RawIOBase: ...
    def open_for_writing(self, key: str) -> io.RawIOBase: ...
    def delete(self, keys: Sequence[str]) -> None: ...
    def delete_folder(self, key: str) -> None: ...
    def abort_uploads(self, key: str) -> None: ...


@dataclass(frozen=True, eq=False)
class StorePath:
    """A path in a store. It is deliberately not an `os.PathLike`, which could be taken for a local folder `s3:`."""

    store: Store
    key: str  # empty for the root

    def __str__(self) -> str:
        return f"{self.store.uri}/{self.key}".rstrip("/")

    def __repr__(self) -> str:
        return f"StorePath({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StorePath) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __lt__(self, other: "StorePath") -> bool:
        return str(self) < str(other)

    def __truediv__(self, name: str | os.PathLike[str]) -> "StorePath":
        steps = [step for step in f"{self.key}/{os.fspath(name)}".split("/") if step not in ("", ".")]
        return StorePath(self.store, "/".join(steps))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> "StorePath":
        return StorePath(self.store, self.key.rpartition("/")[0])

    @property
    def parents(self) -> list["StorePath"]:
        return [self.parent, *self.parent.parents] if self.key else []

    def with_name(self, name: str) -> "StorePath":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "StorePath":
        return StorePath(self.store, str(PurePosixPath(self.key).with_suffix(suffix)))

    def resolve(self) -> "StorePath":
        return self

    def exists(self) -> bool:
        return self.store.info(self.key) is not None

    def is_file(self) -> bool:
        return (info := self.store.info(self.key)) is not None and info.is_file

    def is_dir(self) -> bool:
        return (info := self.store.info(self.key)) is not None and not info.is_file

    def stat(self) -> ObjectInfo:
        if (info := self.store.info(self.key)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return info

    def iterdir(self) -> Iterator["StorePath"]:
        return (StorePath(self.store, info.key) for info in self.store.list(self.key, recursive=False))

    def glob(self, pattern: str) -> Iterator["StorePath"]:
        first, _, rest = pattern.partition("/")
        for path in self.iterdir():
            if fnmatch.fnmatchcase(path.name, first):
                yield from path.glob(rest) if rest else [path]

    def rglob(self, pattern: str) -> Iterator["StorePath"]:
        """Yields the files at any depth whose names match the pattern."""
        paths = (StorePath(self.store, info.key) for info in self.store.list(self.key, recursive=True) if info.is_file)
        return (path for path in paths if fnmatch.fnmatchcase(path.name, pattern))

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Does nothing, since a folder comes into being with its first object."""

    def open(self, mode: str = "r", buffering: int = -1, encoding: str = "utf-8") -> IO[Any]:
        """Opens the object. What is written appears when the file is closed, and nothing can be appended later."""
        if mode not in ("r", "rb", "w", "wb"):
            raise io.UnsupportedOperation(f"{self} is in an object store, which cannot open it with mode {mode!r}.")
        raw: Any = self.store.open_for_reading(self.key) if "r" in mode else self.store.open_for_writing(self.key)
        file = raw if "w" in mode or buffering == 0 else io.BufferedReader(raw)
        return file if "b" in mode else io.TextIOWrapper(file, encoding)

    def read_bytes(self) -> bytes:
        return self.store.read(self.key)

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def write_bytes(self, content: bytes) -> int:
        with self.open("wb") as file:
            return file.write(content)

    def write_text(self, text: str, encoding: str = "utf-8") -> int:
        return self.write_bytes(text.encode(encoding))

    def unlink(self, missing_ok: bool = False) -> None:
        """Deletes the object. A store does not say whether it was there, so a missing one is never an error."""
        self.store.delete([self.key])


Location = Path | StorePath


def relative_name(path: Location, folder: Location) -> str | None:
    """Returns `a/b` for `folder/a/b`, `.` for the folder itself, and None for a path outside it."""
    if isinstance(path, Path) != isinstance(folder, Path):
        return None
    inner = PurePosixPath(str(path))
    return inner.relative_to(str(folder)).as_posix() if inner.is_relative_to(str(folder)) else None


def delete_files(paths: Collection[Location]) -> None:
    """Deletes files that are all in one folder. A store deletes many of them with each request."""
    if objects := [path for path in paths if isinstance(path, StorePath)]:
        objects[0].store.delete([path.key for path in objects])
    else:
        for path in paths:
            path.unlink(missing_ok=True)


def copy_file(source: Location, target: Location) -> None:
    with source.open("rb", buffering=0) as reading, target.open("wb") as writing:
        shutil.copyfileobj(reading, writing, COPY_BYTES)
