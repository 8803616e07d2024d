"""A pretend CUDA device, on which jagline's CUDA branches run under a CPU build of torch.

Tensors really report cuda:0, so `.numpy()` raises, mixing devices raises, and the GPU planner and CUDA's autocast
rules apply. `findings` tells which lines make the host wait, and which use a tensor on a stream without
`record_stream`. It shows nothing of CUDA's kernels, NCCL, UVM, FBGEMM's fused Adam, torch.compile or races.

A test calls `launch` with a function, which then runs on every rank of real processes that have the device.
"""

import hashlib
import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import TESTS, finish, start

_TORCH = importlib.metadata.version("torch")


def _why_unavailable():
    if not (_TORCH.startswith("2.13.") and _TORCH.endswith("+cpu")):
        return f"the pretend device is written for the CPU build of torch 2.13, and this is {_TORCH}"
    return None if shutil.which("g++") else "the pretend device needs g++"


needs_pretend_cuda = pytest.mark.skipif(_why_unavailable() is not None, reason=str(_why_unavailable()))


def library_path():
    """Compiles device.cpp, once for each version of it and each install of torch."""
    source = Path(__file__).with_name("device.cpp")
    torch = Path(importlib.util.find_spec("torch").origin).parent
    digest = hashlib.sha256(source.read_bytes() + f"{torch} {_TORCH}".encode()).hexdigest()[:12]
    path = TESTS.parent / "build" / f"pretend_cuda-{digest}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
        compiling = ["-std=c++20", "-w", "-shared", "-fPIC", f"-I{torch}/include"]
        subprocess.run(["g++", *compiling, source, "-o", unfinished, *linking], check=True, timeout=600)
        unfinished.replace(path)
    return path


def launch(job, folder, world_sizes=(1, 2), timeout=500):
    """Calls `job(folder, ranks)` on every rank, for one world size after the other.

    `job` is a function of a module under tests/support. Returns its JSON results: by world size, a list of the ranks'.
    """
    arguments = [library_path(), f"{job.__module__}:{job.__name__}", folder, *world_sizes]
    finish(start([sys.executable, "-P", "-m", "support.pretend_cuda.ranks", *arguments]), timeout=timeout)
    return {
        ranks: [json.loads(result_path(folder, ranks, rank).read_text()) for rank in range(ranks)]
        for ranks in world_sizes
    }


def result_path(folder, ranks, rank):
    return Path(folder) / f"rank-{rank}-of-{ranks}.json"
