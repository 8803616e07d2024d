"""Starts a job's producers, and on request its trainers, on this machine."""

import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from jagline.batches.stream.endpoint import StreamEndpoint
from jagline.batches.stream.wire import ADDRESS_VARIABLE
from jagline.configs.common.errors import UserError
from jagline.trainer.persia import env, session, utils
from jagline.trainer.persia.slots import Slots, config_paths
from jagline.trainer.runtime.machine import usable_cores

log = logging.getLogger("jagline")

_GRACE_SECONDS = 10
_POLL_SECONDS = 0.05
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_USE_AGENT_STORE")


class PersiaServiceCtx:
    """Starts a job's processes on this machine. Inside it, all of them find the configs and the stream.

    The tables start empty. Leaving the block waits for `nn_worker_func`, and then stops the producers. The arguments
    for the ports and the numbers of PERSIA's servers are ignored.

    Args:
        data_loader_func: The function that each producer process runs.
        nn_worker_func: The function that each trainer process runs. Without it, train inside the `with` block.
        embedding_config: The embedding config, as a dict.
        embedding_config_path: Its YAML file, which is used in place of the dict.
        global_config: The global config, as a dict.
        global_config_path: Its YAML file, which is used in place of the dict.
        data_loader_replica_num: The number of producer processes.
        nproc_per_node: The number of trainer processes.

    Raises:
        RuntimeError: If one of the processes has failed.
    """

    def __init__(
        self,
        data_loader_func: Callable[[], Any] | None = None,
        nn_worker_func: Callable[[], Any] | None = None,
        embedding_config: dict[str, Any] | None = None,
        embedding_config_path: str | Path | None = None,
        global_config: dict[str, Any] | None = None,
        global_config_path: str | Path | None = None,
        data_loader_replica_num: int = 1,
        nproc_per_node: int = 1,
        embedding_worker_replica_num: int = 1,
        embedding_parameter_replica_num: int = 1,
        embedding_worker_port: int = 7777,
        embedding_parameter_server_port: int = 8888,
        nats_server_port: int = 4222,
    ) -> None:
        for name, count in (("data_loader_replica_num", data_loader_replica_num), ("nproc_per_node", nproc_per_node)):
            if count < 1:
                raise UserError(f"{name} is {count}. Give 1 or more.")
        self.data_loader_func = data_loader_func
        self.data_loader_replica_num = data_loader_replica_num
        self.nn_worker_func = nn_worker_func
        self.nproc_per_node = nproc_per_node
        self._configs = {
            env.EMBEDDING_CONFIG_VARIABLE: (embedding_config_path, embedding_config),
            env.GLOBAL_CONFIG_VARIABLE: (global_config_path, global_config),
        }
        self.producers: list[subprocess.Popen[bytes]] = []
        self.trainers: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        session.close()
        self.producers = []
        self.trainers = []
        with ExitStack() as self._cleanup:
            self._publish_configs()
            # A mistake in the configs is reported here once, and not by every child.
            Slots.read(*config_paths())
            self._address = f"flight://127.0.0.1:{self._reserve_port()}"
            self._set_variable(ADDRESS_VARIABLE, self._address)
            session.health_checks.append(self._check)
            self._cleanup.callback(session.health_checks.remove, self._check)
            self._start_all()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            try:
                while kind is None and _running(self.trainers):
                    self._check()
                    time.sleep(_POLL_SECONDS)
            finally:
                session.close(wait=kind is None)
            if kind is None:
                self._check()
                self._dismiss_producers()
                self._check()

    def _publish_configs(self) -> None:
        folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="jagline-persia-")))
        for variable, (path, content) in self._configs.items():
            if not path and content is not None:
                path = folder / f"{variable.removeprefix('PERSIA_').lower()}.yml"
                utils.dump_yaml(content, path)
            if path:
                self._set_variable(variable, str(Path(path).absolute()))

    def _set_variable(self, variable: str, value: str) -> None:
        if variable in os.environ:
            self._cleanup.callback(os.environ.__setitem__, variable, os.environ[variable])
        else:
            self._cleanup.callback(os.environ.pop, variable, None)
        os.environ[variable] = value

    def _reserve_port(self) -> int:
        """Binds a free port without listening. Nobody then gets it by chance, but a server can still take it."""
        holder = self._cleanup.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return int(holder.getsockname()[1])

    def _start_all(self) -> None:
        # Under torchrun every rank comes here, and rank 0's producers feed them all.
        if self.data_loader_func is not None and env.get_rank() == 0:
            count = self.data_loader_replica_num
            self._set_variable(env.PRODUCERS_VARIABLE, str(count))
            process_variables = [{"REPLICA_INDEX": index, "REPLICA_SIZE": count} for index in range(count)]
            self.producers = self._start("producer", self.data_loader_func, process_variables)
        if self.nn_worker_func is not None:
            count = self.nproc_per_node
            shared = {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": self._reserve_port(),
                "WORLD_SIZE": count,
                "LOCAL_WORLD_SIZE": count,
                "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or max(usable_cores() // count, 1),
            }
            ranks = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(count)]
            self.trainers = self._start("trainer", self.nn_worker_func, ranks)

    def _start(
        self, role: str, function: Callable[[], Any], process_variables: Iterable[Mapping[str, object]]
    ) -> list[subprocess.Popen[bytes]]:
        try:
            import cloudpickle
        except ImportError:
            raise UserError("Starting a function needs cloudpickle. Run `pip install 'jagline[persia]'`.") from None
        payload = cloudpickle.dumps(function)
        inherited = {name: value for name, value in os.environ.items() if name not in _LAUNCHER_VARIABLES}
        inherited["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        processes = []
        for variables in process_variables:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "jagline.trainer.persia.child", role],
                stdin=subprocess.PIPE,
                env=inherited | {name: str(value) for name, value in variables.items()},
            )
            self._cleanup.callback(_terminate, process)
            assert process.stdin is not None
            process.stdin.write(len(payload).to_bytes(8, "little") + payload)
            process.stdin.flush()
            processes.append(process)
        return processes

    def _check(self) -> None:
        failures = [
            f"{argument} {number} ended with exit code {code}"
            for argument, processes in (("data_loader_func", self.producers), ("nn_worker_func", self.trainers))
            for number, process in enumerate(processes)
            if (code := process.poll())
        ]
        if failures:
            raise RuntimeError(f"{', and '.join(failures)}. Its own error is above.")

    def _dismiss_producers(self) -> None:
        """Opens a closed stream at the trainer's address, which stops even producers that never reached the trainer."""
        if not _running(self.producers):
            return
        with StreamEndpoint(self._address) as endpoint:
            endpoint.stop()
            deadline = time.monotonic() + _GRACE_SECONDS
            while _running(self.producers) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        if _running(self.producers):
            log.warning("Ending the producers that are still busy %d s after training.", _GRACE_SECONDS)


def ensure_persia_service(*args: Any, **kwargs: Any) -> PersiaServiceCtx:
    """Returns a `PersiaServiceCtx` with these arguments, for use in a `with` statement."""
    return PersiaServiceCtx(*args, **kwargs)


def _running(processes: Iterable[subprocess.Popen[bytes]]) -> bool:
    return any(process.poll() is None for process in processes)


def _terminate(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    if process.stdin is not None:
        with suppress(OSError):
            process.stdin.close()
