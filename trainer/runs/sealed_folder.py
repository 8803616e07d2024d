"""A folder of checksummed files that appears whole or not at all: a checkpoint, a PERSIA dump or a bundle.

The files are written first, and then the manifest that lists them. On a disk, renaming the folder commits it. An object
store has no rename, so there writing the manifest commits it, and a folder without one counts as unfinished. This
module imports no torch.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from jagline.configs.common.disk import sync
from jagline.configs.common.errors import UserError
from jagline.configs.common.store_path import Location, StorePath, copy_file, relative_name
from jagline.trainer.runs.files import checksum, draft_beside, remove, scratch, write_json

_THREADS = 8
_PARTIAL = ".partial"
# During an upload, this file lists the files that the folder is about to gain or lose. If the job is killed, the next
# one knows from it which files jagline wrote.
_UPLOADING = ".uploading.json"

LocationT = TypeVar("LocationT", bound=Location, covariant=True)


def sealed(manifest: dict[str, Any]) -> dict[str, Any]:
    """Returns the manifest with a checksum of its own content added."""
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return content | {"checksum": checksum(json.dumps(content, sort_keys=True).encode())}


def draft_of(folder: Location) -> Location:
    """Returns where the ranks write the files of `folder` until `SealedFolder.commit`."""
    return folder.with_name(folder.name + _PARTIAL) if isinstance(folder, Path) else folder


def is_committed(folder: Location, manifest: str) -> bool:
    return folder.suffix != _PARTIAL and (isinstance(folder, Path) or (folder / manifest).is_file())


def discard_unfinished(parent: Location, names: re.Pattern[str], manifest: str) -> None:
    """Removes the uncommitted folders with such `names`, which killed jobs have left.

    The caller must hold the lock on `parent`.
    """
    for folder in parent.glob("*"):
        if names.fullmatch(folder.name.removesuffix(_PARTIAL)) and not is_committed(folder, manifest):
            remove(folder)
    if isinstance(parent, StorePath):
        parent.store.abort_uploads(parent.key)


def unfinished_upload(folder: Location) -> list[str]:
    """Returns the files that a killed job was uploading to this folder of an object store, if there are any."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        return [*json.loads((folder / _UPLOADING).read_bytes())["files"]] if isinstance(folder, StorePath) else []
    return []


class SealedFolder(Generic[LocationT]):
    """Collects the checksums of a folder's files as they are written, and then seals and commits the folder."""

    def __init__(self, path: LocationT) -> None:
        self.path = path
        self.checksums: dict[str, str] = {}  # by the file's path within the folder

    def write(self, name: str, content: bytes) -> None:
        """Writes a file and records its checksum. `name` may lie in a sub-folder."""
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(content)
        self.add(name, checksum(content))

    def add(self, name: str, known_checksum: str | None = None) -> None:
        """Flushes a file that is already in the folder to disk, and records its checksum."""
        sync(self.path / name)
        self.checksums[name] = known_checksum or checksum(self.path / name)

    def add_subfolder(self, name: str, checksums: Mapping[str, str]) -> None:
        for file, known_checksum in checksums.items():
            self.add(f"{name}/{file}", known_checksum)
        sync(self.path / name)

    def seal(self, manifest_path: Location, manifest: dict[str, Any]) -> None:
        """Writes the manifest, after all other files.

        If it lies outside the folder, writing it is itself the commit.
        """
        for folder in {self.path, *((self.path / name).parent for name in self.checksums)}:
            sync(folder)
        write_json(manifest_path, manifest)
        sync(manifest_path.parent)

    def commit(self, target: Location, replaced: Collection[str] = ()) -> None:
        """Moves the sealed folder to `target`. There, the files named in `replaced` are deleted, and others stay."""
        draft = self.path
        if not isinstance(draft, Path):  # it was written in place, and its manifest has committed it
            return
        old = set(filter(lies_inside, [*replaced, *unfinished_upload(target)]))
        users_files = _files_in(target) - old
        # The manifest is the one file that has no checksum.
        manifests = _files_in(draft) - self.checksums.keys()
        for name in users_files & {*manifests, *self.checksums}:
            raise UserError(f"{target / name} was not written by jagline, so it stays as it is. Move it away.")
        if isinstance(target, StorePath):
            self._upload(target, manifests, old)
        elif users_files or (target.exists() and (target.is_mount() or Path.cwd().is_relative_to(target))):
            self._move_files(draft, target, manifests, old)
        elif target.exists():
            with scratch(target, folder=True) as aside:
                target.rename(aside / "old")
                draft.rename(target)
        else:
            draft.rename(target)
        sync(target.parent)

    def _move_files(self, draft: Path, target: Path, manifests: set[str], old: set[str]) -> None:
        """Commits file by file, for a `target` folder that must itself stay in place."""
        for name in old - manifests - self.checksums.keys():
            (target / name).unlink(missing_ok=True)
            if "/" in name:
                with suppress(OSError):  # a sub-folder that still holds files stays
                    (target / name).parent.rmdir()
        # The manifest moves first, so that after a kill every file in the folder is still listed as jagline's.
        for name in (*manifests, *self.checksums):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(target / name)
        for folder in {(target / name).parent for name in (*manifests, *self.checksums)}:
            sync(folder)

    def _upload(self, target: StorePath, manifests: set[str], old: set[str]) -> None:
        """Commits to an object store.

        The old manifest is deleted first and the new one is uploaded last, so that no reader takes a mixture of files
        for a whole folder.
        """
        new = {*manifests, *self.checksums}
        write_json(target / _UPLOADING, {"format": 1, "files": sorted(old | new)})
        for names in (old & manifests, old - new):
            target.store.delete([(target / name).key for name in names])
        with ThreadPoolExecutor(_THREADS) as pool:
            for names in (new - manifests, manifests):
                list(pool.map(lambda name: copy_file(self.path / name, target / name), names))
        (target / _UPLOADING).unlink()


def lies_inside(name: str) -> bool:
    """Returns whether a manifest's entry names a file in its folder or a sub-folder, and cannot lead out of it."""
    return not {"", ".", ".."} & {*name.split("/")}


def _files_in(folder: Location) -> set[str]:
    """Returns the paths of all files under `folder`, relative to it.

    On a disk an empty sub-folder is listed too, as it may be the user's.
    """
    paths: list[Location] = list(folder.rglob("*"))
    return {str(relative_name(path, folder)) for path in {*paths} - {path.parent for path in paths}}


def on_the_same_disk(folder: Location) -> Location:
    """Returns a path next to which a draft can be made and later renamed into `folder`.

    A rename cannot cross file systems, so for a mount point that path lies inside it.
    """
    return folder / folder.name if isinstance(folder, Path) and folder.is_mount() else folder


@contextmanager
def appearing(path: Location, replaced: Collection[str] = ()) -> Iterator[SealedFolder[Path]]:
    """Yields an empty local folder, which is committed as `path` if the block raises nothing."""
    try:
        with draft_beside(on_the_same_disk(path), folder=True) as temporary:
            folder = SealedFolder(temporary)
            yield folder
            folder.commit(path, replaced)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error


def first_damage(folder: Location, checksums: Mapping[str, str]) -> str | None:
    """Returns what is wrong with the first file that does not match its checksum, or None if all do."""

    def check(name: str) -> str | None:
        try:
            return None if checksum(folder / name) == checksums[name] else f"{name} does not match its checksum"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"

    with ThreadPoolExecutor(_THREADS) as pool:
        return next(filter(None, pool.map(check, checksums)), None)
