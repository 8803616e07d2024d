"""Ends all ranks promptly when one fails, and shows only the first cause. This module does not import torch."""

import atexit
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from jagline.configs.common.errors import StoreError, UserError, lacks_space
from jagline.trainer.runtime.console import printable, without_secrets

_POLL_SECONDS = 0.25
# This is long enough for rank 0 to reach the same mistake and print it, before torchrun reacts to another's exit.
_GRACE_SECONDS = 10
_LOST_PEER = (
    "Connection closed by peer",
    "Connection reset by peer",
    "Broken pipe",
    "Read error",
    "remote process exited",
)

_store: Any = None
_rank = 0
_reporting = threading.Lock()
_leaving = threading.Event()


def watch(store: Any, rank: int) -> None:
    """Ends this process once another rank has reported a failure, whatever the main thread is stuck in."""
    global _store, _rank
    _store = store
    _rank = rank
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(done,), name="jagline-failures", daemon=True)
    watcher.start()
    at_normal_exit(watcher.join)
    at_normal_exit(done.set)


def at_normal_exit(action: Callable[[], object]) -> None:
    """Runs `action` at exit, unless the process ends through `leave`.

    It is for stopping threads that run C++ code, which abort the process if the interpreter shuts down under them.
    """
    atexit.register(lambda: _leaving.is_set() or action())


def _watch(done: threading.Event) -> None:
    with suppress(Exception):  # The store goes away with rank 0, even at a normal end.
        while not _store.check(["shown"]):
            if done.wait(_POLL_SECONDS):
                return
        _reporting.acquire()
        first = json.loads(_store.get("failure"))
        # Each other machine's log gets one line on the cause, unless that was a user's mistake.
        if first["host"] != os.environ.get("GROUP_RANK") and os.environ.get("LOCAL_RANK") == "0" and first["code"] != 2:
            print(f"Rank {first['rank']} failed: {first['summary']}", file=sys.stderr)
        leave(first["code"])


def fail(error: BaseException) -> NoReturn:
    """Shows the error, unless another rank has shown the cause, and ends the process. A user's mistake exits with 2."""
    _reporting.acquire()
    if lacks_space(error) and not isinstance(error, UserError):
        error = UserError(f"The disk is full ({error}). Free some space, and run the same command again.")
    code = 2 if isinstance(error, UserError | StoreError) else 1
    lost_peer = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _LOST_PEER)
    if code == 2:
        text = f"Error: {printable(str(error))}"
    elif lost_peer:
        text = "Error: another rank has died. Run the same command again to resume from the last checkpoint."
    else:
        text = "".join(traceback.format_exception(error)).rstrip()
        text = text if _store is None else f"Rank {_rank} failed:\n{text}"
    text = without_secrets(text)
    if _store is None:
        if code == 2 and os.environ.get("RANK", "0") != "0":
            # The ranks have not met yet, and all make the same mistake. Rank 0 gets time to print it.
            time.sleep(_GRACE_SECONDS)
        print(text, file=sys.stderr)
        leave(code)
    report = json.dumps(
        {"rank": _rank, "host": os.environ.get("GROUP_RANK"), "code": code, "summary": text.splitlines()[-1]}
    )
    try:
        first_report = _store.compare_set("failure", "", report).decode()
    except Exception:
        first_report = report
    if first_report == report:
        print(text, file=sys.stderr, flush=True)
        with suppress(Exception):
            _store.set("shown", "")
    time.sleep(3 * _POLL_SECONDS)  # This keeps our sockets open until the others have read why we are leaving.
    leave(json.loads(first_report)["code"])


def leave(code: int) -> NoReturn:
    """Exits without the interpreter's shutdown, which takes a second with torch and may hang in a collective."""
    _leaving.set()
    atexit._run_exitfuncs()  # This removes temporary files, among other things.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
