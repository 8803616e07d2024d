"""This machine's cores and memory, and settings that make a process use them well. It does not import torch."""

import ctypes
import gc
import os
import sys
from contextlib import suppress
from pathlib import Path

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(round(int(quota) / int(period)), 1))
    return cores


def free_memory() -> int:
    """Returns the bytes that can be allocated without swapping or exceeding a container's limit."""
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError, KeyError):
        free = 1024 * _figures("/proc/meminfo")["MemAvailable:"]
    with suppress(OSError, ValueError, KeyError):
        free = min(
            free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - _figures("/sys/fs/cgroup/memory.stat")["anon"]
        )
    return free


def _figures(path: str) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, Path(path).read_text().splitlines())}


def tune_allocators() -> None:
    """Tunes memory allocation. Call it only in a process that jagline owns, and before torch is imported.

    Huge pages spare random table reads most of their TLB misses. By default glibc would also return each step's larger
    tensors to the kernel, and fault every page in again at the next step.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def collect_less_often() -> None:
    """Makes full garbage collections rarer. Call it only in a process that jagline owns.

    While torch is imported, Python would otherwise walk all its objects again and again.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
