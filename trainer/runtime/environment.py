"""Checks that torch, torchrec and FBGEMM fit together. Neither of the last two declares which torch it needs."""

import importlib
import logging
import re
import sys
import warnings
from dataclasses import dataclass
from importlib.metadata import Distribution
from pathlib import Path

from jagline.configs.common.errors import UserError
from jagline.trainer.runtime.gpus import DRIVER_LIBRARY, has_driver, nvidia_smi


@dataclass(frozen=True)
class MatchedSet:
    """Releases that were built for each other, each as the version that `doctor --fix` installs."""

    torch: str
    torchrec: str
    fbgemm: str


DEFAULT_SET = MatchedSet("2.13.0", "1.8.0", "1.8.0")
MATCHED_SETS = (
    MatchedSet("2.11.0", "1.6.1", "1.6.0"),
    MatchedSet("2.12.1", "1.7.0", "1.7.0"),
    DEFAULT_SET,
    MatchedSet("2.14.1", "1.9.2", "1.9.0"),
)
REMEDY = "Run `jagline doctor --fix`, which installs the matching builds."
_DRIVERLESS_REMEDY = (
    "This machine has no NVIDIA driver, which FBGEMM's CUDA build needs even to load. Run the command on a machine "
    "with a GPU, or run `jagline doctor --fix`, which keeps the CUDA build and adds a CPU one for machines like this."
)


@dataclass(frozen=True)
class Stack:
    """What is installed. A version is None when its package is absent."""

    torch: str | None
    torch_cuda: str | None  # the CUDA version of a CUDA build
    torchrec: str | None
    fbgemm: str | None
    fbgemm_build: str | None  # `cpu` or `cuda`, by the files on disk; None when they are gone
    fbgemm_packages: tuple[str, ...]  # which of `fbgemm-gpu` and `fbgemm-gpu-cpu` pip has on record
    fbgemm_folder: Path | None = None

    @property
    def is_for_gpus(self) -> bool:
        return self.torch_cuda is not None and self.fbgemm_build == "cuda"

    def stand_in_folder(self, fbgemm: str | None) -> Path:
        """Returns the folder for a CPU build of this FBGEMM release, which is installed beside the CUDA build.

        It stands in on machines that share the install but have no driver, such as login nodes.
        """
        assert self.fbgemm_folder is not None
        return self.fbgemm_folder.with_name(f"fbgemm_gpu-{release(fbgemm)}-without-driver")


def installed_stack(path: list[str] | None = None) -> Stack:
    """Reads package metadata and two small files. Imports none of the packages."""
    distributions: dict[str, Distribution] = {}
    for name in ("torch", "torchrec", "fbgemm-gpu", "fbgemm-gpu-cpu"):
        for package in Distribution.discover(name=name, path=sys.path if path is None else path):
            distributions.setdefault(name, package)

    def version(name: str) -> str | None:
        return distributions[name].version if name in distributions else None

    def read_setting(name: str, file: str, key: str) -> str | None:
        location = Path(str(distributions[name].locate_file(file))) if name in distributions else None
        text = location.read_text() if location and location.is_file() else ""
        match = re.search(rf"""^\W*{key}\b[^'"\n]*?"?\s*[:=]\s*['"]([^'"]+)""", text, re.MULTILINE)
        return match[1] if match else None

    # Both FBGEMM wheels write the same folder, so only this file tells which one was installed last.
    packages = tuple(name for name in distributions if name.startswith("fbgemm"))
    target = "fbgemm_gpu/docs/target.default.json.py"
    owner = next((name for name in packages if read_setting(name, target, "variant")), packages[-1] if packages else "")
    return Stack(
        torch=version("torch"),
        torch_cuda=read_setting("torch", "torch/version.py", "cuda"),
        torchrec=version("torchrec"),
        fbgemm=read_setting(owner, target, "version") or version(owner),
        fbgemm_build=read_setting(owner, target, "variant"),
        fbgemm_packages=packages,
        fbgemm_folder=Path(str(distributions[owner].locate_file("fbgemm_gpu"))) if owner else None,
    )


def gpu_driver() -> int | None:
    """Returns the major version of the NVIDIA driver, or None when no GPU is visible."""
    rows = nvidia_smi("driver_version")
    match = re.match(r"(\d+)\.", rows[0][0]) if rows else None
    return int(match[1]) if match else None


def release(version: str | None) -> str:
    """Returns the first two numbers of a version, such as `2.13` for `2.13.0+cpu`."""
    return ".".join((version or "").split(".")[:2])


def set_for(torch: str | None) -> MatchedSet | None:
    return next((matched for matched in MATCHED_SETS if release(matched.torch) == release(torch)), None)


def problems(stack: Stack) -> list[str]:
    """Returns a sentence for each thing that is wrong with the installed packages."""
    installed = {"torch": stack.torch, "torchrec": stack.torchrec, "FBGEMM": stack.fbgemm}
    sentences = [f"{package} is not installed." for package, version in installed.items() if not version]
    if matched := set_for(stack.torch):
        sentences += [
            f"{package} {version} is installed, but torch {release(stack.torch)} needs {release(wanted)}."
            for package, wanted in (("torchrec", matched.torchrec), ("FBGEMM", matched.fbgemm))
            if (version := installed[package]) and release(version) != release(wanted)
        ]
    elif stack.torch:
        first = release(MATCHED_SETS[0].torch)
        last = release(MATCHED_SETS[-1].torch)
        sentences.append(f"torch {stack.torch} is installed, but jagline needs {first} to {last}.")
    if stack.fbgemm and not stack.fbgemm_build:
        sentences.append("FBGEMM's files are gone: uninstalling its CPU or CUDA wheel removes those of both.")
    elif stack.fbgemm_build == "cuda" and stack.torch and not stack.torch_cuda:
        cause = "has overwritten its CPU build" if "fbgemm-gpu-cpu" in stack.fbgemm_packages else "is installed"
        sentences.append(
            f"FBGEMM's CUDA build {cause}, and cannot load with torch {stack.torch}, a build without CUDA."
        )
    elif stack.fbgemm_build == "cpu" and stack.torch_cuda and gpu_driver():
        sentences.append("torch would use this machine's GPU, but FBGEMM is a CPU build.")
    return sentences


def check_environment() -> None:
    if sentences := problems(installed_stack()):
        raise UserError(" ".join([*sentences, REMEDY]))


def prefer_loadable_fbgemm() -> None:
    """Puts the CPU stand-in first on the import path, if there is one and the CUDA build could not load here."""
    stack = installed_stack()
    if stack.is_for_gpus and (folder := stack.stand_in_folder(stack.fbgemm)).is_dir() and not has_driver():
        sys.path.insert(0, str(folder))


def remedy_for(import_error: str) -> str:
    return _DRIVERLESS_REMEDY if DRIVER_LIBRARY in import_error else REMEDY


def import_torchrec() -> None:
    """Imports torchrec quietly, or raises a UserError with the remedy."""
    if sys.modules.get("torchrec"):
        return
    check_environment()
    prefer_loadable_fbgemm()
    # FBGEMM logs through the root logger, which permanently installs a handler unless it already has one.
    root = logging.getLogger()
    placeholder = logging.NullHandler()
    disabled = root.manager.disable
    root.addHandler(placeholder)
    logging.disable()
    try:
        # torch comes first, so that the warning filters that it sets outlast the block below.
        importlib.import_module("torch")
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module("torchrec")
    except Exception as error:
        cause = _root_cause(error)
        raise UserError(f"torchrec does not import: {cause}. {remedy_for(cause)}") from error
    finally:
        logging.disable(disabled)
        root.removeHandler(placeholder)


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"
