"""Runs every benchmark, or those named, and prints a Markdown table. `make bench ARGS="criteo serving"` picks some."""

import importlib
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from common import Result

from jagline.trainer.runtime.machine import tune_allocators, usable_cores

BENCHMARKS = (
    "criteo",
    "checkpoints",
    "feeding",
    "overhead",
    "pcvr_loading",
    "sequences",
    "quality",
    "sparse_json",
    "streaming",
    "lakes",
    "retrieval",
    "logs",
    "logs_scale",
    "events_prepare",
    "serving",
    "shop",
)
GPU_BENCHMARKS = ("dlrm",)


def table_row(result: Result) -> str:
    bounds = (("at least", result.at_least), ("at most", result.at_most))
    target = ", ".join(f"{words} {bound:.3g}{result.unit}" for words, bound in bounds if bound is not None)
    verdict = f"{target}: {'met' if result.met else 'MISSED'}" if target else ""
    spread = f"{min(result.values):.3g} to {max(result.values):.3g}"
    return f"| {result.name} | {result.median:.3g}{result.unit} | {spread} | {verdict} | {result.detail} |"


def measure_here(name: str, folder: Path) -> None:
    tune_allocators()
    for result in importlib.import_module(name).measure(folder):
        print(table_row(result), flush=True)


def main(names: list[str]) -> None:
    if unknown := set(names) - {*BENCHMARKS, *GPU_BENCHMARKS}:
        sys.exit(f"There is no benchmark {min(unknown)!r}. The choices are {', '.join(BENCHMARKS + GPU_BENCHMARKS)}.")
    import torch

    has_gpu = torch.cuda.is_available()
    default_names = BENCHMARKS + GPU_BENCHMARKS if has_gpu else BENCHMARKS
    device = torch.cuda.get_device_name() if has_gpu else "no GPU"
    print(f"{usable_cores()} {platform.machine()} cores, {device}, torch {torch.__version__}\n")
    print("| benchmark | median | spread | target | behind it |\n|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory(prefix="jagline-bench-") as folder:
        for name in names or default_names:
            # Each benchmark gets a process of its own, so that none inherits another's threads or memory.
            subprocess.run([sys.executable, __file__, "--one", name, folder], check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        measure_here(sys.argv[2], Path(sys.argv[3]))
    else:
        main(sys.argv[1:])
