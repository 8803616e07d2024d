"""Installs the builds of torch, torchrec and FBGEMM that fit this machine. Needs only the standard library and pip.

`jagline doctor --fix` calls it, and `make setup` runs it as `python -m jagline.trainer.runtime.repair [auto|cpu|cuda]`.
"""

import argparse
import importlib.util
import shlex
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from jagline.configs.common.errors import UserError
from jagline.trainer.runtime.environment import (
    DEFAULT_SET,
    Stack,
    gpu_driver,
    installed_stack,
    problems,
    release,
    set_for,
)

PYTORCH_INDEX = "https://download.pytorch.org/whl"
CUDA_13_DRIVER = 580  # PyPI's builds of torch and FBGEMM use CUDA 13, which older drivers cannot run
OLDER_CUDA = "12.6"


@dataclass(frozen=True)
class Step:
    """The arguments of a pip command, and those to try if it fails."""

    arguments: list[str]
    fallback: list[str] | None = None


def _install_build(package: str, version: str, cuda: str | None) -> Step:
    if cuda and cuda.startswith("13."):
        return Step(["install", f"{package}==={version}"])  # `===` rules out a `+cpu` build.
    tag = f"cu{cuda.replace('.', '')}" if cuda else "cpu"
    # The tag in the version rules out PyPI's build. The configured index is tried first, since a mirror may have it.
    arguments = ["install", f"{package}=={version}+{tag}"]
    from_pytorch = ["--index-url", f"{PYTORCH_INDEX}/{tag}", "--no-deps", "--timeout", "30", "--retries", "2"]
    return Step(arguments, [*arguments, *from_pytorch])


def write_redirect_wheel(folder: Path, fbgemm: str = DEFAULT_SET.fbgemm) -> Path:
    """Writes an empty `fbgemm-gpu` wheel that depends on `fbgemm-gpu-cpu`, like the one in `cpu/`, for any release."""
    version = f"{fbgemm}+cpu"
    info = f"fbgemm_gpu-{version}.dist-info"
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: fbgemm-gpu\nVersion: {version}\n"
        f"Requires-Dist: fbgemm-gpu-cpu=={fbgemm}\n",
        "WHEEL": "Wheel-Version: 1.0\nGenerator: jagline\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "".join(f"{info}/{name},,\n" for name in ("METADATA", "WHEEL", "RECORD")),
    }
    path = folder / f"fbgemm_gpu-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in files.items():
            wheel.writestr(f"{info}/{name}", text)
    return path


def repair_steps(stack: Stack, driver: int | None, redirect: Callable[[str], Path], broken: bool = False) -> list[Step]:
    """Returns the pip commands that turn `stack` into one that fits a machine with this GPU driver.

    `broken` says that the stack does not import. `redirect` returns the CPU wheel for an FBGEMM version. The installed
    torch is kept if possible, since a cluster's is often fixed.
    """
    if driver is None and stack.is_for_gpus:
        return _steps_without_driver(stack, redirect, broken)
    cuda = None
    if driver is not None:
        cuda = "13.0" if driver >= CUDA_13_DRIVER else OLDER_CUDA
    # A CUDA build of torch runs on a CPU too, and a driver runs the CUDA versions before its own.
    keep_torch = set_for(stack.torch) is not None and (
        cuda is None or (stack.torch_cuda is not None and int(float(stack.torch_cuda)) <= int(float(cuda)))
    )
    wanted = (set_for(stack.torch) if keep_torch else None) or DEFAULT_SET
    steps = []
    if not keep_torch:
        steps.append(_install_build("torch", wanted.torch, cuda))
    elif cuda:
        cuda = stack.torch_cuda
    fits = release(stack.fbgemm) == release(wanted.fbgemm) and stack.fbgemm_build == ("cuda" if cuda else "cpu")
    keep_fbgemm = fits and keep_torch and not broken
    if stack.fbgemm_packages and not keep_fbgemm:
        steps.append(Step(["uninstall", "--yes", *stack.fbgemm_packages]))
    if not keep_fbgemm or "fbgemm-gpu" not in stack.fbgemm_packages:
        steps.append(
            _install_build("fbgemm-gpu", wanted.fbgemm, cuda)
            if cuda
            else Step(["install", str(redirect(wanted.fbgemm))])
        )
    if broken or not keep_torch or release(stack.torchrec) != release(wanted.torchrec):
        # Naming torch brings in its dependencies, and stops another package from replacing it.
        steps.append(Step(["install", f"torchrec=={wanted.torchrec}", f"torch=={release(wanted.torch)}.*"]))
    return steps


def _steps_without_driver(stack: Stack, redirect: Callable[[str], Path], broken: bool) -> list[Step]:
    """Keeps the CUDA builds and adds a CPU stand-in, since a login node shares its install with the GPU nodes."""
    on_cuda_13 = float(stack.torch_cuda or 0) >= 13
    steps = repair_steps(stack, CUDA_13_DRIVER if on_cuda_13 else CUDA_13_DRIVER - 1, redirect)
    fbgemm = (set_for(stack.torch) or DEFAULT_SET).fbgemm
    folder = stack.stand_in_folder(fbgemm)
    if broken or not folder.is_dir():
        steps.append(Step(["install", "--no-deps", "--upgrade", "--target", str(folder), f"fbgemm-gpu-cpu=={fbgemm}"]))
    return steps


def run_pip(step: Step) -> None:
    """Runs one step. pip's output is shown only if the step fails."""
    for arguments in filter(None, (step.arguments, step.fallback)):
        print(f"pip {shlex.join(arguments)}", file=sys.stderr, flush=True)
        command = [sys.executable, "-m", "pip", "--no-input", "--quiet", *arguments]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if result.returncode == 0:
            return
    output = "\n".join(result.stderr.strip().splitlines()[-8:])
    raise UserError(f"pip failed. Check that it can reach its index and write to {sys.prefix}, then retry.\n{output}")


def repair(device: str = "auto", broken: bool = False) -> None:
    if sys.platform != "linux":
        raise UserError("FBGEMM is built for Linux only. Train in a Linux container, or under WSL on Windows.")
    if importlib.util.find_spec("pip") is None:
        raise UserError(f"{sys.executable} has no pip. Add it with `python -m ensurepip`, then retry.")
    driver = None if device == "cpu" else gpu_driver()
    if device == "cuda" and driver is None:
        driver = CUDA_13_DRIVER  # An image is being built for another machine.
    stack = installed_stack()
    if device == "cpu" and stack.torch_cuda:
        # A CUDA build would use the GPU if there is one, so it is replaced.
        stack = replace(stack, torch=None, torch_cuda=None)
    with tempfile.TemporaryDirectory() as folder:
        for step in repair_steps(stack, driver, partial(write_redirect_wheel, Path(folder)), broken):
            run_pip(step)
    importlib.invalidate_caches()
    if remaining := problems(installed_stack()):
        raise UserError(" ".join([*remaining, "Install jagline in a new virtual environment."]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="auto", choices=["auto", "cpu", "cuda"])
    try:
        repair(parser.parse_args().device)
    except UserError as error:
        parser.exit(2, f"{error}\n")
