"""Ranks from Slurm's environment, its warning signal, and the files in deploy/."""

import json
import os
import re
import shutil
import signal
import subprocess

import pytest
import typer
import yaml

from jagline.trainer.cli.app import app
from jagline.trainer.runs.audit import audit
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runtime.slurm import current_task
from jagline.trainer.training.signals import Signals

from support import TESTS, finish, free_port, jagline_command, jobs, start

DEPLOY = TESTS.parent / "deploy"
STEP = {
    "SLURM_JOB_ID": "4711",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
    "SLURM_STEP_NODELIST": "rack[3-4]-gpu[07,09],other",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
}


def test_a_task_of_srun_knows_its_place():
    def place(*process, **changes):
        found = current_task(STEP | changes).rank_environment(*process)
        return [found[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")]

    assert place() == ["5", "7", "1", "2", "rack3-gpu07"]
    assert place(3, 4, MASTER_ADDR="head") == ["23", "28", "7", "8", "head"]
    assert place(SLURM_PROCID="6", SLURM_LOCALID="0", SLURM_NODEID="3")[:4] == ["6", "7", "0", "1"]
    assert place(SLURM_STEP_NODELIST="a1,b[1-3]")[-1] == "a1"
    changes = [{}, {"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "4712"}]
    assert len({current_task(STEP | change).port for change in changes}) == 3
    for alone in ({"RANK": "0"}, {"WORLD_SIZE": "1"}, {"SLURM_PTY_PORT": "1"}, {"SLURM_STEP_NUM_TASKS": "1"}):
        assert current_task(STEP | alone) is None
    assert current_task({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}) is None, "the script of sbatch is no task"


def test_the_tasks_of_srun_save_on_the_warning_and_resume(tmp_path):
    def srun(*outs, **more):
        step = STEP | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_NODEID": "0", **more}
        step["MASTER_PORT"] = str(free_port())
        places = [dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), str(task)) for task in range(2)]
        commands = [jagline_command("train", config, "--out", tmp_path / out) for out in outs]
        return [start(command, step | place) for command, place in zip(commands, places, strict=True)]

    config = jobs.write_job(tmp_path, checkpoint={"every_steps": None})
    assert "set WORLD_SIZE=1" in "".join(finish(task, expect=2).stderr for task in srun("a", "b"))
    first, second = (finish(task, expect=128 + signal.SIGUSR1) for task in srun("a", "a", SPY_ACTION="SIGUSR1@7:1"))
    run = RunFolder(tmp_path / "a")
    assert 7 <= (step := run.latest().progress.step) <= 12
    assert "on 2 CPU rank(s)" in first.stderr and "Training" not in second.stderr
    assert ["Run:" in finish(task).stdout for task in srun("a", "a")] == [True, False]
    assert run.metrics()["train"]["resumed_from_step"] == step and audit(run)["ok"]


def test_a_script_keeps_its_own_handler_for_a_warning():
    heard = []
    before = signal.signal(signal.SIGUSR2, lambda number, _: heard.append(number))
    try:
        with (signals := Signals()).caught():
            signal.raise_signal(signal.SIGUSR2)
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert heard == [signal.SIGUSR2] and not signals.received


@pytest.mark.parametrize("status", [0, 2, 143, 138])
def test_the_slurm_script_requeues_only_after_the_warning(status, tmp_path):
    for name, code in (("srun", status), ("scontrol", 0)):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\nexit {code}\n')
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "9"}
    command = [shutil.which("bash"), DEPLOY / "train.sbatch", "--out", "a run"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=30)
    assert result.returncode == status and "jagline train --out a run" in result.stdout
    assert ("scontrol requeue 9" in result.stdout) == (status == 138)


def resources(name):
    return list(yaml.safe_load_all((DEPLOY / name).read_text()))


def check_arguments(name, *arguments):
    typer.main.get_command(app).commands[name].make_context(name, list(arguments))


@pytest.mark.parametrize("version", ["1.29", "1.37"])
def test_the_kubernetes_files_fit_the_published_schemas(version):
    validator = pytest.importorskip("kubernetes_validate")
    for resource in (*resources("train-job.yaml"), *resources("serve-deployment.yaml")):
        validator.validate(resource, version, strict=True)
    with pytest.raises(validator.ValidationError):
        validator.validate(resource | {"spec": {"misspelt": 1}}, version, strict=True)


def test_the_containers_run_commands_that_exist():
    from torch.distributed.run import get_args_parser

    service, job = resources("train-job.yaml")
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    words = [word.replace("$(NODE_RANK)", "0") for word in (*container["command"][1:], *container["args"])]
    torchrun = get_args_parser().parse_args(words)
    assert int(torchrun.nnodes) == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert torchrun.master_addr == f"{job['metadata']['name']}-0.{service['metadata']['name']}"
    assert torchrun.shutdown_timeout < pod["terminationGracePeriodSeconds"]
    check_arguments(*torchrun.training_script_args)
    entry = json.loads(re.search(r"^ENTRYPOINT (.*)", (DEPLOY / "serve.Dockerfile").read_text(), re.MULTILINE)[1])
    (container,) = resources("serve-deployment.yaml")[0]["spec"]["template"]["spec"]["containers"]
    check_arguments(*entry[1:], *container["args"])
    assert str(container["ports"][0]["containerPort"]) == entry[-1]
