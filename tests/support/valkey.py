"""A real Valkey on loopback."""

import os
import shutil
import subprocess

import pytest

from support import TESTS, free_port
from support.serving import wait_until


class Valkey:
    """It keeps its append-only file in `folder`, and so has its data again after `kill` and `start`."""

    def __init__(self, folder):
        self.client_module = pytest.importorskip("valkey")
        places = os.pathsep.join([os.environ["PATH"], str(TESTS.parent / "build" / "valkey" / "bin")])
        self._program = shutil.which("valkey-server", path=places) or shutil.which("redis-server")
        if self._program is None:
            pytest.skip("valkey-server is not installed")
        self._folder = folder
        self.port = free_port()
        self.url = f"valkey://:s3cret@127.0.0.1:{self.port}"
        self.client = self.client_module.from_url(self.url)
        self.start()

    def start(self):
        options = {"bind": "127.0.0.1", "port": self.port, "dir": self._folder, "requirepass": "s3cret"}
        options |= {"appendonly": "yes", "save": ""}
        arguments = [str(part) for name, value in options.items() for part in (f"--{name}", value)]
        self._process = subprocess.Popen([self._program, *arguments], stdout=subprocess.DEVNULL)
        wait_until(self._answers)

    def kill(self):
        self._process.kill()
        self._process.wait(60)

    def _answers(self):
        try:
            return self.client.ping()
        except self.client_module.ConnectionError:
            return False
