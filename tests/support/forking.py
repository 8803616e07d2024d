"""A module or a script in a real process, but forked from a server that has spent the seconds on importing torchrec."""

import atexit
import logging
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from itertools import dropwhile
from multiprocessing import forkserver
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["support.preloaded"])
_STDIN_PIPES = []  # a child must close these, or it would never see its input end


class Forked:
    """The part of `subprocess.Popen` that the tests and the launchers of ranks use."""

    def __init__(self, args, env, cwd=None, preexec_fn=None, captured=True, stdin=None):
        self.args = args
        self._outputs = [tempfile.NamedTemporaryFile("r") for _ in range(2 * captured)]  # noqa: SIM115
        if captured:
            with mock.patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parents[1])):
                forkserver.ensure_running()
        program = list(dropwhile(lambda option: option in ("-P", "-u"), args[1:]))
        reading_end = None
        if stdin == subprocess.PIPE:
            reading_end, writing_end = os.pipe()
            self.stdin = os.fdopen(writing_end, "wb")
            _STDIN_PIPES.append(self.stdin)
        arguments = program, env, cwd, preexec_fn, reading_end, [file.name for file in self._outputs]
        context = _SERVER if captured else multiprocessing.get_context("fork")
        self._process = context.Process(target=_run, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid
        if reading_end is not None:
            os.close(reading_end)

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def communicate(self, timeout=None):
        self.wait(timeout)
        return tuple(Path(file.name).read_text() for file in self._outputs)

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self._process.kill()

    def terminate(self):
        self._process.terminate()


def _leave_the_agent():
    os.setsid()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _run(program, env, cwd, preexec_fn, stdin, outputs):
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    from jagline.trainer.persia import helper
    from jagline.trainer.runtime import launch

    if outputs:
        os.setsid()
    if preexec_fn:
        preexec_fn()
    while _STDIN_PIPES:
        _STDIN_PIPES.pop().close()
    if stdin is not None:
        os.dup2(stdin, 0)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    env = dict(env)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd or ".")
    is_module = program[0] == "-m"
    sys.argv = program[is_module:]
    if not is_module:
        sys.path.insert(0, os.path.dirname(program[0]))
    sys.path[:0] = [folder for folder in env.get("PYTHONPATH", "").split(":") if folder and folder not in sys.path]
    (log := logging.getLogger("jagline")).handlers.clear()  # a rank inherits its launcher's
    log.setLevel(logging.NOTSET)
    multiprocessing.current_process().daemon = False
    # The ranks of `--nproc`, of torchrun and of PERSIA's helper are forked too.
    SubprocessHandler._popen = lambda _, args, env: Forked(args, env, preexec_fn=_leave_the_agent, captured=False)
    launch.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": lambda *a, **k: Forked(*a, **k, captured=False)})
    helper.subprocess = launch.subprocess
    atexit._clear()
    try:
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing ends its children without them
