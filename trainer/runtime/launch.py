"""Starts the ranks of `--nproc N` on this machine as torchrun would, but ends with their exit code and no traceback."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from jagline.trainer.runtime.machine import usable_cores
from jagline.trainer.runtime.slurm import current_task

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 3


def launch(count: int, arguments: Sequence[str]) -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"OMP_NUM_THREADS": str(max(usable_cores() // count, 1)), **os.environ}
    shared |= {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
    }
    task = current_task()
    rank_variables = [
        task.rank_environment(rank, count) if task else {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        for rank in range(count)
    ]
    ranks = [
        subprocess.Popen(
            [sys.executable, "-P", "-m", "jagline.trainer", *arguments],
            env=shared | variables,
            preexec_fn=_follow_parent,
        )
        for variables in rank_variables
    ]

    def forward(number: int, _: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, forward)
    while True:
        codes = [rank.poll() for rank in ranks]
        if any(codes) or None not in codes:  # One has failed, or all have ended.
            break
        time.sleep(0.05)
    failed_rank, code = next(((rank, code) for rank, code in enumerate(codes) if code), (0, 0))
    if code < 0:
        hint = " The usual cause is a lack of memory." if code == -signal.SIGKILL else ""
        print(f"Rank {failed_rank} was ended by {signal.Signals(-code).name}.{hint}", file=sys.stderr)
    deadline = time.monotonic() + _GRACE_SECONDS
    for rank in ranks:
        try:
            rank.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            rank.kill()
            rank.wait()
    return 128 - code if code < 0 else code


def _follow_parent() -> None:
    """Runs in each new rank.

    It makes Ctrl-C reach the rank only through the launcher, and ends it if the launcher dies.
    """
    os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
