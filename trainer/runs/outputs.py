"""Guards `--out`: a command may replace only its own earlier output, and never an input. It imports no torch."""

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

# An open source, a location (a file, folder or glob), or a checkpoint, which stands for every file that its run read.
Input = Source | Checkpoint | str | os.PathLike[str]

# For each file that marks a run or a bundle: what messages call the folder, and the paths in it that no `--out` may
# name.
_RESERVED = {
    "run.json": (
        "a run",
        r"(checkpoints|receipts|stream|tensorboard)(/.*)?|scores(/(valid|test)\.parquet)?"
        r"|(run|plan|metrics)\.json|config\.yaml",
    ),
    "bundle.json": ("a bundle", r"bundle\.json|model\.onnx|[^/]*\.safetensors|\d+-(base|delta)(/.*)?"),
}
_SIGNATURE = "user.jagline.checksum"  # the extended attribute that marks a file as jagline's


def check_file(out: Location, inputs: Iterable[Input], is_ours: Callable[[Location], bool], what: str) -> None:
    """Checks that the command may write the file `out`. Call it before doing the work.

    `is_ours` says whether an existing file is an earlier output of this command. `what` describes such an output for
    the message, as in "scores".
    """
    check_not_reserved(out)
    if not out.exists():
        return
    if not out.is_file():
        raise UserError(f"--out {out} is {'a folder' if out.is_dir() else 'a pipe or a device'}. Name a new file.")
    for source in inputs:
        if _is_among(out, source):
            whose = "the run's" if isinstance(source, Checkpoint) else "the"
            raise UserError(f"--out {out} is one of {whose} input files. Name a new file.")
    if out.stat().st_size and not is_ours(out):
        raise UserError(
            f"--out {out} exists and is not {what} that jagline wrote, so it stays as it is. "
            "Name a new file, or delete it."
        )


def check_folder(out: Location, is_ours: Callable[[Location], bool], option: str = "--out") -> None:
    """Checks that the folder `out` is new, empty, or an earlier output of this command.

    Other files in it are left alone, so call `check_file` for each file that will be written.
    """
    check_not_reserved(out, option)
    if not out.exists():
        return
    if not (out.is_dir() and (is_ours(out) or all(entry.name.startswith(".") for entry in out.iterdir()))):
        raise UserError(f"{out} exists and holds something else, so it stays as it is. Choose another {option}.")


def check_not_reserved(out: Location, option: str = "--out") -> None:
    """Refuses an output that would overwrite a part of a run or of a bundle."""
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
    """Marks the file `written`, which is about to become `out`, as jagline's for as long as its content is unchanged.

    A table's content does not show who wrote it. So its checksum is stored in an extended attribute or, where there are
    none, in a hidden file next to it.
    """
    signature = checksum(written).encode()
    if isinstance(out, Path):
        with suppress(OSError, AttributeError):
            return os.setxattr(written, _SIGNATURE, signature)
    # The existing file's checksum is kept too, in case the job dies before that file is replaced.
    _signature_file(out).write_bytes(b" ".join([signature, checksum(out).encode() if out.exists() else b""]))


def is_signed(out: Location) -> bool:
    """Returns whether `sign` has marked this file, and it has not changed since."""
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


def _is_among(out: Location, source: Input) -> bool:
    """Returns whether `out` is one of the files of this input."""
    if isinstance(source, Source):
        return any(_is_same_file(out, file.name) for file in source.files)
    if isinstance(source, Checkpoint):
        data = source.config.data
        locations = [*data.train, *data.valid, *data.test, *(join.path for join in data.joins), *data.stream.sample]
        locations += source.config.events.items or []
        return any(_is_among(out, location) for location in locations) or _was_read(out, source)
    location = os.fspath(source)
    with suppress(UserError):
        is_in_store = "://" in location.removeprefix("file://")
        if is_in_store == isinstance(out, StorePath):
            return any(_is_same_file(out, file.name) for file in list_files(location))
    return False


def _was_read(out: Location, checkpoint: Checkpoint) -> bool:
    """Returns whether the run read the file `out`, judging by its name and content.

    A run's paths are relative to the folder that it was started in, so they may not lead to the file from here.
    """
    if isinstance(out, StorePath):  # a URI is absolute, so comparing locations was enough
        return False
    files = (file for split in checkpoint.job["inputs"].values() for file in split)
    if fingerprints := {fingerprint for name, _, fingerprint in files if os.path.basename(name) == out.resolve().name}:
        with suppress(UserError):
            return open_source(out, checkpoint.config.data.text).files[0].fingerprint in fingerprints
    return False


def _is_same_file(out: Location, other: str) -> bool:
    if isinstance(out, StorePath):
        return str(out) == other
    return os.path.exists(other) and out.samefile(other)
