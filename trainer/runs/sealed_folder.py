"""A folder of checksummed files that appears whole or not at all: a checkpoint, a PERSIA dump or a bundle.

The files are written first, and then the manifest that lists them. On a disk one rename commits. A store has no
rename, so there the manifest itself does, and a folder without one counts as unfinished. Imports no torch.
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
# In a store, the names of the files that a folder is about to get or to lose. After a kill, they are known as ours.
_UPLOADING = ".uploading.json"

Place = TypeVar("Place", bound=Location, covariant=True)


def sealed(manifest: dict[str, Any]) -> dict[str, Any]:
    """The manifest with a checksum of its own content."""
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return content | {"checksum": checksum(json.dumps(content, sort_keys=True).encode())}


def draft_of(folder: Location) -> Location:
    """Where several ranks write the files of `folder`, until `SealedFolder.commit`."""
    return folder.with_name(folder.name + _PARTIAL) if isinstance(folder, Path) else folder


def is_committed(folder: Location, manifest: str) -> bool:
    return folder.suffix != _PARTIAL and (isinstance(folder, Path) or (folder / manifest).is_file())


def discard_unfinished(parent: Location, names: re.Pattern[str], manifest: str) -> None:
    """Removes what killed jobs have left of the folders with such `names`. The caller holds the lock."""
    for folder in parent.glob("*"):
        if names.fullmatch(folder.name.removesuffix(_PARTIAL)) and not is_committed(folder, manifest):
            remove(folder)
    if isinstance(parent, StorePath):
        parent.store.abort_uploads(parent.key)


def unfinished_upload(folder: Location) -> list[str]:
    """The files of a folder in a store whose writer was killed."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        return [*json.loads((folder / _UPLOADING).read_bytes())["files"]] if isinstance(folder, StorePath) else []
    return []


class SealedFolder(Generic[Place]):
    def __init__(self, path: Place) -> None:
        self.path = path
        self.checksums: dict[str, str] = {}  # by the file's path within the folder

    def write(self, name: str, content: bytes) -> None:
        """`name` may lie in a sub-folder."""
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(content)
        self.add(name, checksum(content))

    def add(self, name: str, known_checksum: str | None = None) -> None:
        """Flushes and lists a file that is already in the folder."""
        sync(self.path / name)
        self.checksums[name] = known_checksum or checksum(self.path / name)

    def add_subfolder(self, name: str, checksums: Mapping[str, str]) -> None:
        for file, known_checksum in checksums.items():
            self.add(f"{name}/{file}", known_checksum)
        sync(self.path / name)

    def seal(self, manifest_path: Location, manifest: dict[str, Any]) -> None:
        """Writes the manifest, last of all. One that lies outside the folder is itself the commit."""
        for folder in {self.path, *((self.path / name).parent for name in self.checksums)}:
            sync(folder)
        write_json(manifest_path, manifest)
        sync(manifest_path.parent)

    def commit(self, target: Location, replaced: Collection[str] = ()) -> None:
        """Makes the sealed folder `target`. Of what is there, the files `replaced` go, and all else stays."""
        draft = self.path
        if not isinstance(draft, Path):  # it was written in place, and its manifest has committed it
            return
        old = set(filter(lies_inside, [*replaced, *unfinished_upload(target)]))
        others = _files_in(target) - old
        # The manifest is the one file that has no checksum.
        manifests = _files_in(draft) - self.checksums.keys()
        for name in others & {*manifests, *self.checksums}:
            raise UserError(f"{target / name} was not written by jagline, so it stays as it is. Move it away.")
        if isinstance(target, StorePath):
            self._upload(target, manifests, old)
        elif others or (target.exists() and (target.is_mount() or Path.cwd().is_relative_to(target))):
            # The folder itself must stay. The manifest goes first, so after a kill every file is still known as ours.
            for name in old - manifests - self.checksums.keys():
                (target / name).unlink(missing_ok=True)
                if "/" in name:
                    with suppress(OSError):  # unless there is more in it
                        (target / name).parent.rmdir()
            for name in (*manifests, *self.checksums):
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).replace(target / name)
            for folder in {(target / name).parent for name in (*manifests, *self.checksums)}:
                sync(folder)
        elif target.exists():
            with scratch(target, folder=True) as aside:
                target.rename(aside / "old")
                draft.rename(target)
        else:
            draft.rename(target)
        sync(target.parent)

    def _upload(self, target: StorePath, manifests: set[str], old: set[str]) -> None:
        new = {*manifests, *self.checksums}
        write_json(target / _UPLOADING, {"format": 1, "files": sorted(old | new)})
        for names in (old & manifests, old - new):
            target.store.delete([(target / name).key for name in names])
        with ThreadPoolExecutor(_THREADS) as pool:
            for names in (new - manifests, manifests):
                list(pool.map(lambda name: copy_file(self.path / name, target / name), names))
        (target / _UPLOADING).unlink()


def lies_inside(name: str) -> bool:
    """Whether a manifest's entry names a file of its folder, perhaps in a sub-folder."""
    return not {"", ".", ".."} & {*name.split("/")}


def _files_in(folder: Location) -> set[str]:
    """By their paths within it. On a disk an empty folder counts too, as it may be the user's."""
    paths: list[Location] = list(folder.rglob("*"))
    return {str(relative_name(path, folder)) for path in {*paths} - {path.parent for path in paths}}


def on_the_same_disk(folder: Location) -> Location:
    """What to make a draft beside, so that it can be renamed into `folder`."""
    return folder / folder.name if isinstance(folder, Path) and folder.is_mount() else folder


@contextmanager
def appearing(path: Location, replaced: Collection[str] = ()) -> Iterator[SealedFolder[Path]]:
    """An empty local folder, which is committed as `path` if the block ends well."""
    try:
        with draft_beside(on_the_same_disk(path), folder=True) as temporary:
            yield (folder := SealedFolder(temporary))
            folder.commit(path, replaced)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error


def first_damage(folder: Location, checksums: Mapping[str, str]) -> str | None:
    """What is wrong with the first of these files that is not as it was sealed."""

    def check(name: str) -> str | None:
        try:
            return None if checksum(folder / name) == checksums[name] else f"{name} does not match its checksum"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"

    with ThreadPoolExecutor(_THREADS) as pool:
        return next(filter(None, pool.map(check, checksums)), None)
