"""Real processes and small data sets for the tests."""

import os
import resource
import secrets
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from support.forking import Forked

TESTS = Path(__file__).parents[1]
SHARED = TESTS.parent.parent / "shared" / "data"
FIXTURES = TESTS / "fixtures"
TIMEOUT = 240
_FORKED = ("train", "tune", "evaluate", "predict", "export", "compare", "report", "demo", "plan", "recommend", "calls")
_TORCHRUN = "torch.distributed.run"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the evaluation data is absent")


def free_port():
    """Below those that the system hands out, one of which any other connection could take before it is used."""
    while True:
        port = 10_000 + secrets.randbelow(10_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def start(command, env=None, forked=None, **options):
    """A process in a session of its own, which can import the modules in tests/.

    It comes from the fork server if `forked`, unless CUDA may have been set up there. That is the default for torchrun,
    and for the commands that would import torchrec.
    """
    if os.environ.get("JAGLINE_TEST_QUICK"):
        pytest.skip("starts a process")
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(TESTS), **(env or {})}
    command = list(map(str, command))
    is_slow = command[1:3] == ["-m", _TORCHRUN] or (command[1:3] == ["-P", "-m"] and command[4] in _FORKED)
    if (is_slow if forked is None else forked) and not os.path.exists("/dev/nvidiactl"):
        return Forked(command, environment, **options)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment, start_new_session=True, **pipes, **options)


def with_a_full_disk():
    """A `preexec_fn` for `start`. The kernel refuses writes past this size, as it does on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def finish(process, expect=0, timeout=TIMEOUT):
    """Waits for the process and checks its exit code, unless `expect` is None."""
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        import psutil

        for child in psutil.Process(process.pid).children(recursive=True):
            child.kill()
        os.killpg(process.pid, signal.SIGKILL)
        pytest.fail(f"Timed out: {process.args}\n{process.communicate()[1][-4000:]}")
    assert expect is None or process.returncode == expect, (
        f"exit {process.returncode}\n{stdout[-2000:]}\n{stderr[-6000:]}"
    )
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def jagline_command(*arguments):
    return [sys.executable, "-P", "-m", "jagline.trainer", *arguments]


def jagline(*arguments, expect=0, **options):
    return finish(start(jagline_command(*arguments), **options), expect)


def torchrun_command(ranks, *arguments, port=None):
    rendezvous = ["--master-addr", "127.0.0.1", "--master-port", port or free_port()]
    return [sys.executable, "-m", _TORCHRUN, "--nproc-per-node", ranks, *rendezvous, *arguments]


def torchrun(ranks, *arguments, expect=0, **options):
    return finish(start(torchrun_command(ranks, *arguments), **options), expect)


def click_rows(rows, seed=0):
    """Every kind of feature, with nulls and empty histories, and two labels that depend on them."""
    rng = np.random.default_rng(seed)
    user = rng.integers(0, 40, rows)
    item = rng.integers(0, 25, rows)
    price = rng.normal(size=rows)
    now = 1_700_000_000 + rng.integers(0, 10**7, rows)
    lengths = rng.integers(0, 7, rows)
    history = [rng.integers(0, 25, length).tolist() for length in lengths]
    logit = (user % 2) * 2 - 1 + price + np.array([events[0] % 2 if events else 0.5 for events in history]) - 0.5
    clicked = rng.random(rows) < 1 / (1 + np.exp(-2 * logit))
    return pa.table(
        {
            "user_id": user,
            "item_id": item,
            "city": pa.array(
                [f"city {code}" for code in rng.integers(0, 6, rows)], pa.string(), mask=rng.random(rows) < 0.1
            ),
            "tags": pa.array(
                [[f"t{tag}" for tag in rng.integers(0, 9, rng.integers(0, 4))] for _ in range(rows)],
                pa.list_(pa.string()),
            ),
            "price": pa.array(price, mask=rng.random(rows) < 0.05),
            "profile": pa.array(rng.normal(size=(rows, 3)).tolist(), pa.list_(pa.float32())),
            "timestamp": now,
            "history_item_id": pa.array(history, pa.list_(pa.int64())),
            "history_time": pa.array(
                [(time - 60 * 4 ** np.arange(length)).tolist() for time, length in zip(now, lengths, strict=True)],
                pa.list_(pa.int64()),
            ),
            "clicked": clicked.astype(np.int64),
            "bought": (clicked & (rng.random(rows) < 0.3 + 0.4 * (item % 2))).astype(np.int64),
        }
    )
