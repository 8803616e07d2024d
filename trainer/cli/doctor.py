"""`jagline doctor`."""

import os
import platform
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from jagline.configs.common.errors import UserError
from jagline.trainer.runtime import environment
from jagline.trainer.runtime.environment import Stack, gpu_driver, installed_stack, problems, remedy_for
from jagline.trainer.runtime.gpus import Gpu, gpus_without_kernels, visible_gpus
from jagline.trainer.runtime.repair import repair
from jagline.trainer.selfcheck import runner


def doctor(
    fix: Annotated[bool, typer.Option("--fix", help="Install the builds that fit this machine, with pip.")] = False,
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Also train small jobs on the GPUs, and hold them against plain PyTorch.")
    ] = False,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="WORD", help="With --gpu: leave out the checks whose name has this.")
    ] = None,
    run_checks: Annotated[Path | None, typer.Option(hidden=True)] = None,  # how --gpu starts its ranks
) -> None:
    """Describe this machine, and check that torch, torchrec and FBGEMM fit it and each other."""
    if run_checks:
        return runner.run_on_this_rank(run_checks)
    if fix:
        repair()
        if _import_failure("torchrec"):
            repair(broken=True)
    stack = installed_stack()
    gpus = visible_gpus()
    for name, value in _facts(stack, gpus).items():
        typer.echo(f"{name:<9} {value}")
    # A mismatch shows when FBGEMM loads its libraries. torchrec takes seconds more, worth it only after a repair.
    causes = " ".join(problems(stack) or _import_failure("torchrec" if fix else "fbgemm_gpu"))
    if causes:
        raise UserError(f"{causes} {'Install jagline in a new virtual environment.' if fix else remedy_for(causes)}")
    unsupported_gpus = gpus_without_kernels(gpus, stack.fbgemm_folder) if stack.fbgemm_folder else []
    if unsupported_gpus:
        raise UserError(" ".join(unsupported_gpus))
    typer.echo("The installed packages fit together.")
    if gpu:
        failures = runner.run_checks(skip or ())
        typer.echo(f"{failures} of the checks failed." if failures else "Every check passed.")
        raise typer.Exit(min(failures, 1))


def _facts(stack: Stack, gpus: list[Gpu]) -> dict[str, str]:
    driver = gpu_driver()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    kinds = "".join(f"{count} x {kind.name}, " for kind, count in Counter(gpus).items())
    gpu = f"{kinds}NVIDIA driver {driver}" if driver else "none visible"
    if driver and not stack.torch_cuda:
        gpu += "; unused until `jagline doctor --fix` installs the CUDA builds"
    torch_build = f"CUDA {stack.torch_cuda}" if stack.torch_cuda else "CPU"
    return {
        "machine": f"{platform.system()} {platform.machine()}, {cores} cores",
        "GPU": gpu,
        "Python": f"{platform.python_version()} in {sys.prefix}",
        "torch": f"{stack.torch} ({torch_build} build)" if stack.torch else "absent",
        "torchrec": stack.torchrec or "absent",
        "FBGEMM": f"{stack.fbgemm} ({(stack.fbgemm_build or 'unknown').upper()} build)" if stack.fbgemm else "absent",
    }


def _import_failure(module: str) -> list[str]:
    """Tries the import in another process, since a mismatched library can crash instead of raising."""
    code = f"from {environment.__name__} import prefer_loadable_fbgemm; prefer_loadable_fbgemm(); import {module}"
    result = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    if result.returncode == 0:
        return []
    lines = result.stderr.strip().splitlines() or [f"Python exited with status {result.returncode}"]
    # torch wraps the loader's error, which is the one that names a missing library.
    cause = next((line for line in lines if line.startswith("OSError")), lines[-1])
    return [f"{module} does not import: {cause.rstrip('.')}."]
