"""What the pretend device has seen, and which line of jagline, or of a test, is behind it."""

import os
import sys
import sysconfig
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from jagline.trainer import Callback

_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(torch.__file__).parents[1]), "<")
_DEVICE = tuple(str(Path(__file__).with_name(name)) for name in ("device.py", "findings.py"))
_ROOT = f"{Path(__file__).resolve().parents[3]}/"


class Finding(NamedTuple):
    kind: str  # "wait" for the device, or a use on a "stream" that was not recorded
    operation: str
    line: str  # the innermost one outside the libraries
    through: tuple[str, ...]  # the libraries' functions between that line and the operation, innermost first

    def __str__(self):
        return f"{self.operation} at {self.line}"

    @property
    def is_ours(self):
        """Whether a wait is one that jagline could avoid."""
        if any(function.endswith(("_sparse_data_dist", ".dist_init")) for function in self.through):
            return False  # TorchRec's input_dist reads its sizes, on a side stream
        # gloo copies gradients through the host, where NCCL would not, and DDP settles its buckets once.
        in_ddp = self.through[:1] in (("_engine_run_backward",), ("DistributedDataParallel._pre_forward",))
        return not (in_ddp and self.operation == "aten::copy_" and os.environ["WORLD_SIZE"] != "1")


_open_lists = []


def note(kind, operation):
    if not _open_lists:
        return
    frame = sys._getframe()
    through = []
    while frame.f_back and frame.f_code.co_filename.startswith((*_LIBRARIES, *_DEVICE)):
        if frame.f_code.co_filename not in _DEVICE:
            through.append(frame.f_code.co_qualname)
        frame = frame.f_back
    line = f"{_short_path(frame.f_code.co_filename)}:{frame.f_lineno}"
    for found in _open_lists:
        found.append(Finding(kind, operation, line, tuple(through)))


@cache
def _short_path(file):
    return os.path.realpath(file).removeprefix(_ROOT)


def waits(findings):
    """Those of jagline's own making, each as "operation at line"."""
    return [str(finding) for finding in findings if finding.kind == "wait" and finding.is_ours]


def unrecorded(findings):
    return sorted({str(finding) for finding in findings if finding.kind == "stream"})


@contextmanager
def watching():
    """Gives a list, which gains every finding inside the context."""
    _open_lists.append([])
    try:
        yield _open_lists[-1]
    finally:
        _open_lists.pop()


class StepWaits(Callback):
    """Keeps the waits from the end of one step to the end of the next, unless an epoch's end or a save lies between."""

    on_all_ranks = True
    steps_ended = 0  # in this process

    def __init__(self, findings):
        self.waits = []
        self.all_waits = 0  # TorchRec's own too
        self.steps = 0
        self._findings = findings
        self._step_began = None

    def after_step(self, state):
        if self._step_began is not None and state.progress.epoch_step > 1:
            in_step = self._findings[self._step_began :]
            self.waits += waits(in_step)
            self.all_waits += sum(finding.kind == "wait" for finding in in_step)
            self.steps += 1
        self._step_began = len(self._findings)
        StepWaits.steps_ended += 1

    def after_save(self, state, path):
        self._step_began = None
