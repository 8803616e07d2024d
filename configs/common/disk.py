"""Makes what has been written outlast a crash."""

import os

from jagline.configs.common.store_path import Location, StorePath


def sync(path: Location) -> None:
    """Flushes a file, or a folder's list of names, to the disk. A store has done that before it answered."""
    if isinstance(path, StorePath):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
