"""Lets a reader in a store ask a live trainer not to delete a checkpoint. On a disk, a shared lock does that."""

import uuid
import weakref
from contextlib import suppress

from jagline.configs.common.errors import StoreError, UserError
from jagline.configs.common.store_path import Location, StorePath
from jagline.trainer.storage.lease import is_leased, lease_on
from jagline.trainer.storage.retries import without_retries

_FOLDER = ".readers"
_LONGEST_READ_SECONDS = 6 * 3600  # An older note is taken to be from a reader that died.


def note_reader(folder: StorePath, reader: object) -> None:
    """Leaves a note that `folder` is being read, which is removed when `reader` is garbage-collected.

    No note is written unless another job is training the run, so a finished run may be read-only.
    """
    if lease_on(folder):
        return
    note = folder.parent / _FOLDER / f"{folder.name}.{uuid.uuid4().hex}"
    # A reader may lack the right to write, or the store's client library.
    with suppress(StoreError, UserError):
        if any(map(is_leased, folder.parents[1:])):
            note.write_bytes(b"")
            weakref.finalize(reader, _withdraw, note)


def has_readers(folder: StorePath, newest: Location) -> bool:
    """Returns whether `folder` has a recent note, and deletes old ones.

    A note's age is measured against the object `newest`, so that only the store's clock is used.
    """
    for note in (folder.parent / _FOLDER).glob(f"{folder.name}.*"):
        with suppress(FileNotFoundError):
            if newest.stat().st_mtime - note.stat().st_mtime < _LONGEST_READ_SECONDS:
                return True
            note.unlink()
    return False


def _withdraw(note: StorePath) -> None:
    with suppress(StoreError), without_retries():
        note.unlink()
