"""The one rule for `--out`: a command replaces only what it writes itself, and never an input. Imports no torch."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from jagline.batches.sources.base import Source
from jagline.batches.sources.listing import list_files
from jagline.batches.sources.opening import open_source
from jagline.configs.common.errors import StoreError, UserError
from jagline.configs.common.store_path import Location, StorePath, relative_name
from jagline.trainer.runs.files import check_no_mangled_uri, checksum
from jagline.trainer.runs.folder import Checkpoint

# An open source, a location (file, folder or glob), or a checkpoint, which stands for all that its run read.
Input = Source | Checkpoint | str | os.PathLike[str]

# By the file that marks a run or a bundle, the paths inside it that only its own command writes.
_RESERVED = {
    "run.json": (
        "a run",
        r"(checkpoints|receipts|stream|tensorboard)(/.*)?|scores(/(valid|test)\.parquet)?"
        r"|(run|plan|metrics)\.json|config\.yaml",
    ),
    "bundle.json": ("a bundle", r"bundle\.json|model\.onnx|[^/]*\.safetensors|\d+-(base|delta)(/.*)?"),
}
_SIGNATURE = "user.jagline.checksum"


def check_file(out: Location, inputs: Iterable[Input], is_ours: Callable[[Location], bool], what: str) -> None:
    """Call it before the work. `is_ours` says whether a file that is there already holds `what`, such as "scores"."""
    check_not_reserved(out)
    if not out.exists():
        return
    if not out.is_file():
        raise UserError(f"--out {out} is {'a folder' if out.is_dir() else 'a pipe or a device'}. Name a new file.")
    for given in inputs:
        if _is_among(out, given):
            whose = "the run's" if isinstance(given, Checkpoint) else "the"
            raise UserError(f"--out {out} is one of {whose} input files. Name a new file.")
    if out.stat().st_size and not is_ours(out):
        raise UserError(
            f"--out {out} exists and is not {what} that jagline wrote, so it stays as it is. "
            "Name a new file, or delete it."
        )


def check_folder(out: Location, is_ours: Callable[[Location], bool], option: str = "--out") -> None:
    """A folder must be new, empty or this command's own. Its other files stay; `check_file` those to be written."""
    check_not_reserved(out, option)
    if out.exists() and not (out.is_dir() and (is_ours(out) or all(p.name[0] == "." for p in out.iterdir()))):
        raise UserError(f"{out} exists and holds something else, so it stays as it is. Choose another {option}.")


def check_not_reserved(out: Location, option: str = "--out") -> None:
    check_no_mangled_uri(out, option)
    path = out.resolve()
    for folder in path.parents:
        for marker, (owner, reserved) in _RESERVED.items():
            if re.fullmatch(reserved, str(relative_name(path, folder))) and _is_file(folder / marker):
                raise UserError(f"{option} {out} is part of {owner}, {folder}. Choose another.")


def _is_file(path: Location) -> bool:
    with suppress(OSError, StoreError):  # the user's rights may end below this folder
        return path.is_file()
    return False


def sign(written: Path, out: Location) -> None:
    """Marks the file `written`, which is about to become `out`, as jagline's for as long as its content stays.

    A table's content cannot tell who wrote it. The mark is an extended attribute or, failing that, a hidden file.
    """
    signature = checksum(written).encode()
    if isinstance(out, Path):
        with suppress(OSError, AttributeError):
            return os.setxattr(written, _SIGNATURE, signature)
    # The old signature stays too, in case the old file does.
    _signature_file(out).write_bytes(b" ".join([signature, checksum(out).encode() if out.exists() else b""]))


def is_signed(out: Location) -> bool:
    signatures = []
    if isinstance(out, Path):
        with suppress(OSError, AttributeError):
            signatures.append(os.getxattr(out, _SIGNATURE))
    with suppress(OSError):
        signatures += _signature_file(out).read_bytes().split()
    return bool(signatures) and checksum(out).encode() in signatures


def _signature_file(out: Location) -> Location:
    target = out.resolve()
    return target.with_name(f".{target.name[:200]}.jagline-checksum")


def _is_among(out: Location, given: Input) -> bool:
    if isinstance(given, Source):
        return any(_same(out, file.name) for file in given.files)
    if isinstance(given, Checkpoint):
        data = given.config.data
        locations = [*data.train, *data.valid, *data.test, *(join.path for join in data.joins), *data.stream.sample]
        locations += given.config.events.items or []
        return any(_is_among(out, location) for location in locations) or _was_read(out, given)
    location = os.fspath(given)
    with suppress(UserError):
        if ("://" in location.removeprefix("file://")) == isinstance(out, StorePath):
            return any(_same(out, file.name) for file in list_files(location))
    return False


def _was_read(out: Location, checkpoint: Checkpoint) -> bool:
    """By content, since a run knows its files by paths from the folder that it was started in."""
    if isinstance(out, StorePath):  # its name is the same from everywhere
        return False
    files = (file for split in checkpoint.job["inputs"].values() for file in split)
    if known := {fingerprint for name, _, fingerprint in files if os.path.basename(name) == out.resolve().name}:
        with suppress(UserError):
            return open_source(out, checkpoint.config.data.text).files[0].fingerprint in known
    return False


def _same(out: Location, other: str) -> bool:
    if isinstance(out, StorePath):
        return str(out) == other
    return os.path.exists(other) and out.samefile(other)
