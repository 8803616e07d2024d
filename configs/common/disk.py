"""Flushes what has been written, so that it survives a crash."""

import os

from jagline.configs.common.store_path import Location, StorePath


def sync(path: Location) -> None:
    """Flushes a file, or a folder's list of names, to the disk. An object store's writes are already durable."""
    if isinstance(path, StorePath):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
