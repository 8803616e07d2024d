"""Writes files so that they appear whole or not at all, on a disk or in an object store.

It also locks folders and computes checksums. It imports no torch.
"""

import fcntl
import json
import os
import re
import shutil
import socket
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from jagline.configs.common.disk import sync
from jagline.configs.common.errors import UserError
from jagline.configs.common.store_path import COPY_BYTES, Location, copy_file, relative_name
from jagline.embeddings.checkpoint.streamed_file import new_digest
from jagline.trainer.storage.lease import LOCK, leased

# The name of a scratch file or folder. The groups are the output's name and a hash of the host's name.
_SCRATCH = re.compile(r"(?s)\.(.*)\.jagline-([0-9a-f]{8})-[0-9a-f]{8}\.partial")
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:")


def check_no_mangled_uri(path: Location, option: str = "--out") -> None:
    """Refuses a URI that went through `Path`, which turns `s3://bucket` into the local folder `s3:`.

    The message leaves the URI out, as it may hold a secret.
    """
    if isinstance(path, Path) and any(_SCHEME.fullmatch(part) for part in path.parts):
        raise UserError(f"{option} is a Path, not a URI. Give a URI as text that begins like s3://.")


@contextmanager
def scratch(beside: Path, folder: bool = False) -> Iterator[Path]:
    """Yields a hidden file or folder next to `beside`, and removes it afterwards.

    It is locked while in use, so a later call can recognise and remove one that a killed process left.
    """
    name = beside.name[:48]
    host = checksum(socket.gethostname().encode())[:8]
    check_no_mangled_uri(beside)
    beside.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError), os.scandir(beside.parent) as entries:
        for entry in entries:
            # Locks may not reach across machines, so another machine's scratch is removed only if it is for the same
            # output.
            if (match := _SCRATCH.fullmatch(entry.name)) and (match[1] == name or match[2] == host):
                _remove_if_abandoned(Path(entry.path))
    while True:
        path = beside.with_name(f".{name}.jagline-{host}-{uuid.uuid4().hex[:8]}.partial")
        if folder:
            path.mkdir()
        else:
            path.touch()
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:  # another process removed it as abandoned before we could lock it
            continue
        try:
            with suppress(OSError):  # without locks, no other process removes scratch files either
                fcntl.flock(descriptor, fcntl.LOCK_SH)
            if path.exists():
                yield path
                return
        finally:
            _remove(path)
            os.close(descriptor)


def _remove_if_abandoned(path: Path) -> None:
    with suppress(OSError):
        descriptor = os.open(path, os.O_NOFOLLOW | os.O_NONBLOCK | (os.O_RDONLY if path.is_dir() else os.O_RDWR))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(path)
        finally:
            os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def remove(folder: Location, first: str | None = None) -> None:
    """Deletes a folder and its content, if it exists.

    In an object store, the file named `first` is deleted before the others.
    """
    if isinstance(folder, Path):
        if folder.exists():
            shutil.rmtree(folder)
        return
    if first:
        (folder / first).unlink()
    folder.store.delete_folder(folder.key)


def move(source: Location, target: Location, last: str) -> None:
    """Renames a folder.

    An object store has to copy it. The file named `last` is then copied last, and its original deleted first.
    """
    if isinstance(source, Path):
        source.rename(str(target))
        return
    names = [str(relative_name(path, source)) for path in source.rglob("*") if path.name != LOCK]
    for name in sorted(names, key=lambda name: name == last):
        copy_file(source / name, target / name)
    remove(source, first=last)


def draft_beside(path: Location, folder: bool = False) -> AbstractContextManager[Path]:
    """Returns a local `scratch` in which to build `path`.

    It lies next to `path`, or in the temporary folder if `path` is in an object store.
    """
    return scratch(path if isinstance(path, Path) else Path(tempfile.gettempdir(), "upload"), folder)


@contextmanager
def replacing(path: Location) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block raises nothing.

    If `path` is a symbolic link, the link stays and its target is replaced.
    """
    try:
        target = path.resolve()
        with draft_beside(target) as temporary:
            yield temporary
            if isinstance(target, Path):
                sync(temporary)
                temporary.replace(target)
            else:
                copy_file(temporary, target)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error


def locked(folder: Location, option: str) -> AbstractContextManager[None]:
    """Returns a context that keeps other jobs out of `folder`.

    `option` is the option that named the folder, for messages.
    """
    if isinstance(folder, Path):
        return _locked_on_disk(folder, option)
    return nullcontext() if os.environ.get("JAGLINE_NO_LOCK") == "1" else leased(folder, option)


@contextmanager
def _locked_on_disk(folder: Path, option: str) -> Iterator[None]:
    """Holds an flock, which the kernel releases when the process dies, so a dead job leaves no stale lock."""
    check_no_mangled_uri(folder, option)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = folder / LOCK
        file = lock.open("a+")
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another {option}.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"Another job ({lock.read_text().strip()}) is using {folder}. Stop it, or choose another {option}."
            ) from None
        except OSError as error:
            if os.environ.get("JAGLINE_NO_LOCK") != "1":
                raise UserError(
                    f"Cannot lock {folder}: {error.strerror}. Its file system seems to lack flock, which keeps "
                    "two jobs out of one folder. Mount it with locking (`-o flock` on Lustre, no `nolock` on NFS), "
                    f"choose another {option}, or set JAGLINE_NO_LOCK=1 and see to it yourself that only one job runs."
                ) from None
        file.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}", file=file, flush=True)
        yield


def write_file(path: Location, content: str | bytes) -> None:
    """Writes a file that appears whole or not at all."""
    data = content.encode() if isinstance(content, str) else content
    if isinstance(path, Path):
        with replacing(path) as temporary:
            temporary.write_bytes(data)
    else:
        path.write_bytes(data)  # an upload is atomic already


def write_json(path: Location, value: Any) -> None:
    write_file(path, json.dumps(value, indent=1) + "\n")


def checksum(source: Location | bytes) -> str:
    if isinstance(source, bytes):
        return new_digest(source).hexdigest()
    digest = new_digest()
    buffer = memoryview(bytearray(1 << 20 if isinstance(source, Path) else COPY_BYTES))
    file: Any
    with source.open("rb", buffering=0) as file:
        while size := file.readinto(buffer):
            digest.update(buffer[:size])
    return digest.hexdigest()
