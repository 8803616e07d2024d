"""How a reader in a store asks a live trainer not to delete a checkpoint. On a disk, a shared lock does that."""

import uuid
import weakref
from contextlib import suppress

from jagline.configs.common.errors import StoreError, UserError
from jagline.configs.common.store_path import Location, StorePath
from jagline.trainer.storage.lease import is_leased, lease_on
from jagline.trainer.storage.retries import without_retries

_FOLDER = ".readers"
_LONGEST_READ_SECONDS = 6 * 3600  # an older note is a dead reader's


def note_reader(folder: StorePath, reader: object) -> None:
    """The note lasts while `reader` lives. A run that no other job trains gets none, so it may be read-only."""
    if lease_on(folder):
        return
    note = folder.parent / _FOLDER / f"{folder.name}.{uuid.uuid4().hex}"
    with suppress(StoreError, UserError):  # a reader may lack the right to write, or the client
        if any(map(is_leased, folder.parents[1:])):
            note.write_bytes(b"")
            weakref.finalize(reader, _withdraw, note)


def has_readers(folder: StorePath, newest: Location) -> bool:
    """The age of a note is judged by the store's own clock, against the object `newest`."""
    for note in (folder.parent / _FOLDER).glob(f"{folder.name}.*"):
        with suppress(FileNotFoundError):
            if newest.stat().st_mtime - note.stat().st_mtime < _LONGEST_READ_SECONDS:
                return True
            note.unlink()
    return False


def _withdraw(note: StorePath) -> None:
    with suppress(StoreError), without_retries():
        note.unlink()
