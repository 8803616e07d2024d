"""Makes the tasks of an `srun` step the ranks of one job. This module does not import torch."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from jagline.trainer.runtime.machine import usable_cores

# This is set for a rank that Slurm started. Slurm may bind a task to its cores, so the rank's share cannot be counted
# later.
RANK_CORES = "JAGLINE_RANK_CORES"
# This range lies below the ports that Linux hands out by itself.
_FIRST_PORT = 20000
_PORTS = 10000
_STEPS_PER_JOB = 16


@dataclass(frozen=True)
class Task:
    """This process's place in its step."""

    number: int
    tasks: int
    local_number: int
    local_tasks: int
    node: int
    master: str
    port: int
    cores: int

    def rank_environment(self, process: int = 0, processes: int = 1) -> dict[str, str]:
        """Returns the variables that torchrun would set for one of the `processes` that each task runs."""
        values = {
            "RANK": self.number * processes + process,
            "WORLD_SIZE": self.tasks * processes,
            "LOCAL_RANK": self.local_number * processes + process,
            "LOCAL_WORLD_SIZE": self.local_tasks * processes,
            "GROUP_RANK": self.node,
            "MASTER_ADDR": self.master,
            "MASTER_PORT": self.port,
            RANK_CORES: max(self.cores // processes, 1),
        }
        return {name: str(value) for name, value in values.items()}


def current_task(environment: Mapping[str, str] = os.environ) -> Task | None:
    """Returns this process's task, or None unless `srun` has started several and nothing else has given it a rank.

    The script that `sbatch` runs is not a step. In a shell from `srun --pty`, only one task runs the command.
    """
    tasks = int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == 1 or "RANK" in environment or environment.get("WORLD_SIZE") == "1" or "SLURM_PTY_PORT" in environment:
        return None
    tasks_by_node = _expanded(environment["SLURM_STEP_TASKS_PER_NODE"])
    node = int(environment["SLURM_NODEID"])
    first_host = "127.0.0.1" if len(tasks_by_node) == 1 else _first_host(environment["SLURM_STEP_NODELIST"])
    # Jobs and steps that share a node get different ports.
    step = int(environment["SLURM_JOB_ID"]) * _STEPS_PER_JOB + int(environment["SLURM_STEP_ID"])
    cores = usable_cores()
    share = int(environment.get("SLURM_CPUS_ON_NODE", cores)) // tasks_by_node[node]
    return Task(
        number=int(environment["SLURM_PROCID"]),
        tasks=tasks,
        local_number=int(environment["SLURM_LOCALID"]),
        local_tasks=tasks_by_node[node],
        node=node,
        master=environment.get("MASTER_ADDR", first_host),
        port=int(environment.get("MASTER_PORT", _FIRST_PORT + step % _PORTS)),
        cores=min(cores, share),
    )


def take_rank_from_slurm() -> None:
    """Under `srun`, makes this process look to the rest of jagline as if torchrun had started it."""
    if task := current_task():
        os.environ.update(task.rank_environment())
        log = logging.getLogger("jagline")
        if task.number and log.level == logging.INFO:  # Ranks other than 0 log only warnings.
            log.setLevel(logging.WARNING)


def _expanded(counts: str) -> list[int]:
    """Expands Slurm's list of counts, such as `2(x3),1` to [2, 2, 2, 1]."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts) for _ in range(int(times or 1))]


def _first_host(hosts: str) -> str:
    """Returns the first host of a Slurm host list, such as `rack3-gpu07` for `rack[3-4]-gpu[07,09-12],other`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).partition(",")[0]
