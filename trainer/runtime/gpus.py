"""Finds this machine's GPUs, and whether the installed FBGEMM has kernels for them. It does not import torch."""

import ctypes
import mmap
import os
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

DRIVER_LIBRARY = "libnvidia-ml.so.1"
_FATBIN_START = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # magic, version and header size of NVIDIA's kernel container
# The driver compiles a PTX entry for any later GPU. The other kind runs only within its own major version.
_PTX = 1
_ONE_CAPABILITY = 0x100000  # This flags a target such as sm_100a, which uses features that no other GPU has.


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 86 for compute capability 8.6


@dataclass(frozen=True, order=True)
class Target:
    """What a kernel was built for."""

    capability: int
    is_ptx: bool
    is_exact: bool

    def runs_on(self, gpu: Gpu) -> bool:
        if self.is_exact:
            return gpu.capability == self.capability
        return gpu.capability >= self.capability and (self.is_ptx or gpu.capability // 10 == self.capability // 10)

    def __str__(self) -> str:
        return f"{self.capability / 10:.1f}{' exactly' if self.is_exact else ''}"


def has_driver() -> bool:
    """Returns whether the NVIDIA driver's library is installed, regardless of which GPUs are visible."""
    try:
        ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return False
    return True


def nvidia_smi(fields: str) -> list[list[str]]:
    """Returns a row of these fields for each GPU.

    There are none without a driver, or if CUDA_VISIBLE_DEVICES hides all.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    try:
        query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [[cell.strip() for cell in line.split(",")] for line in answer.splitlines()]


def visible_gpus() -> list[Gpu]:
    chosen = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    return [
        Gpu(name, int(capability.replace(".", "")))
        for index, uuid, name, capability in (row for row in nvidia_smi("index,uuid,name,compute_cap") if len(row) == 4)
        if capability.replace(".", "").isdigit() and (not chosen or index in chosen or uuid.startswith(tuple(chosen)))
    ]


def kernel_targets(library: Path) -> list[Target]:
    """Returns the targets in the first container of GPU kernels in a shared library."""
    targets = []
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = data.find(_FATBIN_START)
        if start >= 0:
            entry = start + 16
            end = entry + struct.unpack_from("<Q", data, start + 8)[0]
            while entry < end:
                kind, header, size, capability, flags = struct.unpack_from("<H2xIQ12xI8xQ", data, entry)
                targets.append(Target(capability, kind == _PTX, bool(flags & _ONE_CAPABILITY)))
                entry += header + size
    return targets


def gpus_without_kernels(gpus: list[Gpu], fbgemm_folder: Path) -> list[str]:
    """Returns a sentence for each kind of GPU on which FBGEMM would fail with "no kernel image is available"."""
    library = fbgemm_folder / "fbgemm_gpu_tbe_training_forward.so"
    targets = kernel_targets(library) if gpus and library.is_file() else []
    if not targets:
        return []
    built_for = ", ".join(dict.fromkeys(map(str, sorted(targets))))
    return [
        f"FBGEMM has no kernels for the {gpu.name} (compute capability {gpu.capability / 10:.1f}): this build is for "
        f"{built_for}. Build FBGEMM from source for that GPU, or hide it with CUDA_VISIBLE_DEVICES."
        for gpu in dict.fromkeys(gpus)
        if not any(target.runs_on(gpu) for target in targets)
    ]
