"""A folder of checksummed files that appears whole or not at all: a checkpoint, a PERSIA dump or a bundle.

The files reach the disk first, then the manifest that lists them, and one rename commits. Imports no torch.
"""

import json
import shutil
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jagline.configs.common.errors import UserError
from jagline.trainer.runs.files import checksum, sync, write_json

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

    def commit(self, target: Path) -> None:
        """Renames the sealed folder to `target`, in place of any folder that is there."""
        old = _hidden_beside(target, "old")
        if target.exists():
            target.rename(old)
        self.path.rename(target)
        sync(target.parent)
        shutil.rmtree(old, ignore_errors=True)


@contextmanager
def appearing(path: Path) -> Iterator[SealedFolder]:
    """An empty folder, which is committed as `path` if the block ends well."""
    folder = SealedFolder(_hidden_beside(path, "partial"))
    try:
        folder.path.mkdir(parents=True)
        yield folder
        folder.commit(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(folder.path, ignore_errors=True)


def first_damage(folder: Path, checksums: Mapping[str, str]) -> str | None:
    """What is wrong with the first of these files that is not as it was sealed."""

    def check(name: str) -> str | None:
        try:
            return None if checksum(folder / name) == checksums[name] else f"{name} does not match its checksum"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"

    with ThreadPoolExecutor(_CHECKING_THREADS) as pool:
        return next(filter(None, pool.map(check, checksums)), None)


def _hidden_beside(path: Path, ending: str) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.{ending}")
