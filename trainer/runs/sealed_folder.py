"""A folder of checksummed files that appears whole or not at all: a checkpoint, a PERSIA dump or a bundle.

The files reach the disk first, then the manifest that lists them, and one rename commits. Imports no torch.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jagline.configs.common.disk import sync
from jagline.configs.common.errors import UserError
from jagline.trainer.runs.files import checksum, scratch, write_json

_CHECKING_THREADS = 8


def sealed(manifest: dict[str, Any]) -> dict[str, Any]:
    """The manifest with a checksum of its own content."""
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return content | {"checksum": checksum(json.dumps(content, sort_keys=True).encode())}


class SealedFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checksums: dict[str, str] = {}  # by the file's path within the folder

    def write(self, name: str, content: bytes) -> None:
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

    def seal(self, manifest_path: Path, manifest: dict[str, Any]) -> None:
        """Writes the manifest, last of all. One that lies outside the folder is itself the commit."""
        sync(self.path)
        write_json(manifest_path, manifest)
        sync(manifest_path.parent)

    def commit(self, target: Path, replaced: Collection[str] = ()) -> None:
        """Makes the sealed folder `target`. Of what is there, the files `replaced` go, and all else stays."""
        others = {path.name for path in target.iterdir()} - set(replaced) if target.exists() else set()
        ours = [path.name for path in self.path.iterdir()]
        for name in others.intersection(ours):
            raise UserError(f"{target / name} was not written by jagline, so it stays as it is. Move it away.")
        if others or (target.exists() and (target.is_mount() or Path.cwd().is_relative_to(target))):
            # The folder itself must stay. The manifest goes first, so after a kill every file is still known as ours.
            for name in set(replaced) - set(ours):
                (target / name).unlink(missing_ok=True)
            for name in sorted(ours, key=lambda name: name in self.checksums):
                (self.path / name).replace(target / name)
            sync(target)
        elif target.exists():
            with scratch(target, folder=True) as old:
                target.rename(old / "old")
                self.path.rename(target)
        else:
            self.path.rename(target)
        sync(target.parent)


@contextmanager
def appearing(path: Path, replaced: Collection[str] = ()) -> Iterator[SealedFolder]:
    """An empty folder, which is committed as `path` if the block ends well."""
    try:
        with scratch(path / path.name if path.is_mount() else path, folder=True) as temporary:
            yield (folder := SealedFolder(temporary))
            folder.commit(path, replaced)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error


def first_damage(folder: Path, checksums: Mapping[str, str]) -> str | None:
    """What is wrong with the first of these files that is not as it was sealed."""

    def check(name: str) -> str | None:
        try:
            return None if checksum(folder / name) == checksums[name] else f"{name} does not match its checksum"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"

    with ThreadPoolExecutor(_CHECKING_THREADS) as pool:
        return next(filter(None, pool.map(check, checksums)), None)
