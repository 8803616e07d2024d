"""A stored bundle or delta: safetensors files, and a manifest with their checksums. This module imports no torch."""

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
    """Opens a bundle, a delta or a publication folder, and checks each file against the manifest as it is read."""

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
        """Returns a file's content.

        The checksum is taken of these very bytes, so a file that is changed meanwhile cannot slip through.
        """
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
        """Returns the error to raise for this problem."""
        return UserError(f"{self.path} is damaged: {problem}. Copy or export it again.")


class BundleWriter:
    """Writes a bundle's files into `folder`. Add to `manifest` as needed, and call `seal` last."""

    def __init__(self, folder: SealedFolder[Path], **manifest: Any) -> None:
        self.folder = folder
        self.manifest: dict[str, Any] = {"format": FORMAT, "id": uuid.uuid4().hex, **manifest}

    def write(self, name: str, content: bytes | Mapping[str, np.ndarray]) -> str:
        """Writes bytes, or arrays as a safetensors file, and returns `name`."""
        if not isinstance(content, bytes):
            content = safetensors.numpy.save({key: np.ascontiguousarray(array) for key, array in content.items()})
        self.folder.write(name, content)
        return name

    def seal(self) -> None:
        self.folder.seal(self.folder.path / MANIFEST, sealed(self.manifest | {"files": self.folder.checksums}))


@contextmanager
def publishing_to(target: str, run: RunFolder) -> Iterator[None]:
    """Checks that the run may publish to the folder `target`, and keeps other jobs out of it meanwhile."""
    folder = location(target)
    check_writable(folder, PUBLICATION, "publish.to")
    if relative_name(run.path.resolve(), folder.resolve()):
        raise UserError(f"publish.to, {folder}, holds the run itself. Choose another folder.")
    if relative_name(folder.resolve(), run.path.resolve()):
        # Publishing puts files inside the run. Without run.json, the next job would take the folder for the user's.
        run.mark()
    with locked(folder, "publish.to"):
        yield


def check_writable(path: Location, kind: str, option: str) -> list[str]:
    """Checks that `path` is new, empty or an earlier bundle of this kind, and returns that bundle's files."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        files = [MANIFEST, *manifest.get("files", ())] if manifest["kind"] == kind else []
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        files = []
    check_folder(path, lambda _: bool(files or (kind == MODEL and unfinished_upload(path))), option)
    return files
