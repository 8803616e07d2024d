"""A stored bundle or delta: safetensors files, and a manifest with their checksums. Imports no torch."""

import json
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jagline.configs.common.errors import UserError
from jagline.configs.common.store_path import Location, relative_name
from jagline.configs.common.versions import check_format
from jagline.configs.loading import load_config
from jagline.configs.run import RunConfig
from jagline.trainer.runs.files import checksum, locked
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.outputs import check_folder
from jagline.trainer.runs.sealed_folder import SealedFolder, lies_inside, sealed, unfinished_upload
from jagline.trainer.runs.upgrade import upgraded_config
from jagline.trainer.storage.locations import LocationLike, location

FORMAT = 1
MANIFEST = "bundle.json"
INDEX = "index.safetensors"
ENCODERS = "encoders.safetensors"
DENSE = "dense.safetensors"
ONNX = "model.onnx"
# The manifest's `kind`: a whole model, the changes to one, or a folder of both that training writes to.
MODEL = "model"
DELTA = "delta"
PUBLICATION = "publication"


class Bundle:
    def __init__(self, path: LocationLike) -> None:
        self.path = location(path)
        if not (self.path / MANIFEST).is_file():
            reason = f"it has no {MANIFEST}" if self.path.exists() else "it does not exist"
            if (self.path / "run.json").is_file():
                reason = f"it is a run. Export it first: jagline export {self.path} --out BUNDLE"
            raise UserError(f"{self.path} is not a bundle: {reason}.")
        try:
            self.manifest: dict[str, Any] = json.loads((self.path / MANIFEST).read_bytes())
            check_format(self.manifest["format"], FORMAT, self.path)
        except UserError:
            raise
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            raise self.damaged(f"{MANIFEST} is unreadable") from None
        if sealed(self.manifest) != self.manifest:
            raise self.damaged(f"{MANIFEST} does not match its checksum")
        self.kind: str = self.manifest["kind"]

    @cached_property
    def config(self) -> RunConfig:
        if self.kind != MODEL:
            raise UserError(f"{self.path} is a {self.kind}, not a whole model. Name the folder that holds it.")
        return upgraded_config(load_config(self.manifest["config"]))

    def read(self, name: str) -> bytes:
        """The very bytes that were checked, so a file that changes meanwhile cannot slip through."""
        if name not in self.manifest["files"] or not lies_inside(name):
            raise self.damaged(f"{MANIFEST} does not list {name}")
        try:
            content = (self.path / name).read_bytes()
        except OSError as error:
            raise self.damaged(f"{name} cannot be read ({error.strerror})") from None
        if checksum(content) != self.manifest["files"][name]:
            raise self.damaged(f"{name} does not match its checksum")
        return content

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        return safetensors.numpy.load(self.read(name))

    def damaged(self, problem: str) -> UserError:
        return UserError(f"{self.path} is damaged: {problem}. Copy or export it again.")


class BundleWriter:
    def __init__(self, folder: SealedFolder[Path], **manifest: Any) -> None:
        self.folder = folder
        self.manifest: dict[str, Any] = {"format": FORMAT, "id": uuid.uuid4().hex, **manifest}

    def write(self, name: str, content: bytes | Mapping[str, np.ndarray]) -> str:
        if not isinstance(content, bytes):
            content = safetensors.numpy.save({key: np.ascontiguousarray(array) for key, array in content.items()})
        self.folder.write(name, content)
        return name

    def seal(self) -> None:
        self.folder.seal(self.folder.path / MANIFEST, sealed(self.manifest | {"files": self.folder.checksums}))


@contextmanager
def publishing_to(target: str, run: RunFolder) -> Iterator[None]:
    """Keeps other jobs out of the folder."""
    folder = location(target)
    check_writable(folder, PUBLICATION, "publish.to")
    if relative_name(run.path.resolve(), folder.resolve()):
        raise UserError(f"publish.to, {folder}, holds the run itself. Choose another folder.")
    if relative_name(folder.resolve(), run.path.resolve()):
        run.mark()  # or else a job that is killed early would leave a folder that it does not know again
    with locked(folder, "publish.to"):
        yield


def check_writable(path: Location, kind: str, option: str) -> list[str]:
    """Only an empty folder, or an earlier bundle of this kind, may be written to. Returns that bundle's files."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        files = [MANIFEST, *manifest.get("files", ())] if manifest["kind"] == kind else []
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        files = []
    check_folder(path, lambda _: bool(files or (kind == MODEL and unfinished_upload(path))), option)
    return files
