"""Local folders for the files that a job can make again, and that therefore never go into a store."""

import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import rmtree
from typing import Any

from jagline.configs.common.store_path import Location, StorePath, relative_name

_stores: dict[Path, str] = {}  # the URI that each working root stands for


def working_folder(folder: Location) -> Path:
    """Returns the local folder for the working files of `folder`.

    For a folder on a disk, that is the folder itself. For one in a store, it is a temporary folder on each machine,
    which lasts while the job runs.
    """
    if isinstance(folder, Path):
        return folder
    store: Any = folder.store
    if store.working_root is None:
        store.working_root = Path(tempfile.mkdtemp(prefix="jagline-"))
        weakref.finalize(store, rmtree, store.working_root, ignore_errors=True)
    _stores[store.working_root] = store.uri
    path = Path(store.working_root, folder.key)
    path.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def working_in(folder: StorePath, root: Path) -> Iterator[None]:
    """Puts the working folders of this store under `root`, which the ranks of one machine share."""
    store: Any = folder.store
    before = store.working_root
    store.working_root = root
    try:
        yield
    finally:
        store.working_root = before
        _stores.pop(root, None)


def lasting_name(name: str) -> str:
    """Returns a name for a file in a working folder that is the same on every machine and in every job."""
    for root, uri in _stores.items():
        if inside := relative_name(Path(name), root):
            return f"{uri}/{inside}"
    return name
