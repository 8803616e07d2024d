"""`python -m MODULE` in a real process, but forked from a server that has spent the seconds on importing torchrec."""

import logging
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["support.preloaded"])


class Forked:
    """The part of `subprocess.Popen` that the tests and the `--nproc` launcher use."""

    def __init__(self, args, env, cwd=None, preexec_fn=os.setsid, captured=True):
        self.args = args
        self._outputs = [tempfile.NamedTemporaryFile("r") for _ in range(2 * captured)]  # noqa: SIM115
        if captured:
            with mock.patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parents[1])):
                forkserver.ensure_running()
        arguments = args[args.index("-m") + 1 :], env, cwd, preexec_fn, [file.name for file in self._outputs]
        context = _SERVER if captured else multiprocessing.get_context("fork")
        self._process = context.Process(target=_run, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid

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


def _run(arguments, env, cwd, preexec_fn, outputs):
    from jagline.trainer.runtime import launch

    preexec_fn()
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    env = dict(env)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd or ".")
    sys.argv = arguments
    (log := logging.getLogger("jagline")).handlers.clear()  # a rank inherits its launcher's
    log.setLevel(logging.NOTSET)
    multiprocessing.current_process().daemon = False
    # The ranks of `--nproc` are forked too.
    launch.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": lambda *a, **k: Forked(*a, **k, captured=False)})
    runpy.run_module(arguments[0], run_name="__main__")
