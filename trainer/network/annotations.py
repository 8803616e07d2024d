"""Skips TorchRec's two dozen profiler spans per step, which cost the host time even when no profiler is running."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.autograd.profiler import record_function

_NO_SPAN = nullcontext()


class SkippedSpans:
    """Within this context, and while no profiler runs, TorchRec's `record_function` spans do nothing."""

    _active = False

    def __init__(self) -> None:
        for name, module in list(sys.modules.items()):
            if name.startswith("torchrec.distributed.") and vars(module).get("record_function") is record_function:
                vars(module)["record_function"] = span

    def __enter__(self) -> None:
        SkippedSpans._active = not torch.autograd._profiler_enabled()

    def __exit__(self, *_: object) -> None:
        SkippedSpans._active = False


def span(*arguments: Any, **options: Any) -> AbstractContextManager[Any]:
    """Works like `record_function`, unless spans are being skipped."""
    return _NO_SPAN if SkippedSpans._active else record_function(*arguments, **options)
