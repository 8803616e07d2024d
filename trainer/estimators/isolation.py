"""Lets a job train inside its caller's process, and puts back all that it changed there."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from jagline.configs.common.errors import UserError
from jagline.trainer.runtime.console import configure_logging
from jagline.trainer.runtime.distributed import end_group
from jagline.trainer.runtime.slurm import current_task

log = logging.getLogger("jagline")

# torch's generator and process group belong to the whole process, so threads take turns with them.
_torch_lock = threading.RLock()


@contextmanager
def isolated(verbose: bool) -> Iterator[list[str]]:
    """Yields a list that collects jagline's warnings. Unless `verbose`, nothing is logged meanwhile."""
    _require_one_rank()
    with _torch_lock, _torch_restored(), _process_group_restored(), _captured_log(verbose) as warnings:
        yield warnings


@contextmanager
def borrowed_generator() -> Iterator[None]:
    """Lets the block draw from torch's CPU generator without disturbing the caller, or a fit on another thread."""
    with _torch_lock, torch.random.fork_rng(devices=[]):
        yield


def _require_one_rank() -> None:
    has_peers = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
    if has_peers or os.environ.get("WORLD_SIZE", "1") != "1" or current_task():
        raise UserError(
            "An estimator fits in one process, but this is one of several ranks. Call jagline.trainer.train instead."
        )


@contextmanager
def _torch_restored() -> Iterator[None]:
    cuda = torch.backends.cuda
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=range(torch.cuda.device_count())))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        if torch.cuda.is_available():
            stack.callback(torch.cuda.set_device, torch.cuda.current_device())
            stack.callback(setattr, cuda.matmul, "allow_tf32", cuda.matmul.allow_tf32)
            stack.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
        yield


@contextmanager
def _process_group_restored() -> Iterator[None]:
    """Ends the process group if the job started it, so that the caller can still start one."""
    if torch.distributed.is_initialized():
        yield
        return
    had_interface = "GLOO_SOCKET_IFNAME" in os.environ
    excepthook = sys.excepthook  # torch replaces it with one that prefixes the rank
    try:
        yield
    finally:
        end_group()
        sys.excepthook = excepthook
        if not had_interface:
            os.environ.pop("GLOO_SOCKET_IFNAME", None)


class _WarningCollector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextmanager
def _captured_log(verbose: bool) -> Iterator[list[str]]:
    handlers = log.handlers
    level = log.level
    propagate = log.propagate
    collector = _WarningCollector()
    try:
        if verbose:
            log.handlers = list(handlers)
            configure_logging()
            log.addHandler(collector)
        else:
            log.handlers = [collector]
            log.setLevel(logging.WARNING)
            log.propagate = False
        yield collector.messages
    finally:
        log.handlers = handlers
        log.setLevel(level)
        log.propagate = propagate
