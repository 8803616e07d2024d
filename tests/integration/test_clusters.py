"""Jobs on two machines, and the waits between ranks. Run as a script, this file is a PERSIA job."""

import errno
import fcntl
import os
import signal
import sys
import time
from pathlib import Path

import pytest

from jagline.configs import UserError
from jagline.trainer.runs.audit import audit
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runtime.distributed import check_local_sizes
from jagline.trainer.runtime.rendezvous import Peer, check_peers

from support import finish, jagline, jagline_command, jobs
from support.heads import Spy
from support.nodes import elastic_agents, two_nodes

HERE = Path(__file__).parent
IMPORTS_THIS_FILE = {"PYTHONPATH": f"{HERE}:{HERE.parent}"}


def break_the_first_attempt(folder):
    """Rank 1 dies while rank 0 sleeps, so that only one agent counts a restart."""
    asleep = folder / "asleep"
    died = folder / "died"
    if died.exists():
        (folder / f"restarts-{os.environ['TORCHELASTIC_RESTART_COUNT']}").touch()
    elif os.environ["RANK"] == "0":
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # or torchrun would wait 30 seconds before it kills
        asleep.touch()
        time.sleep(600)
    else:
        jobs.wait_for(asleep.exists)
        died.touch()
        os.kill(os.getpid(), signal.SIGKILL)


class Breaking(Spy):
    def forward(self, inputs):
        if self.calls == 17:
            break_the_first_attempt(Path(os.environ["MARKS"]))
        return super().forward(inputs)


@pytest.fixture(scope="module")
def nodes():
    with two_nodes() as found:
        yield found


def finish_after_a_restart(nodes, folder, *arguments):
    with elastic_agents(nodes, *arguments, env={"MARKS": str(folder), **IMPORTS_THIS_FILE}) as agents:
        for agent in agents:
            finish(agent)
    assert sorted(path.name for path in folder.glob("restarts-*")) == ["restarts-0", "restarts-1"]


def test_two_nodes_resume_although_their_restart_counts_differ(nodes, tmp_path):
    config = jobs.write_job(tmp_path, model={"name": "test_clusters:Breaking"})
    finish_after_a_restart(nodes, tmp_path, "-m", "jagline.trainer", "train", config, "--out", tmp_path / "run")
    run = RunFolder(tmp_path / "run")
    assert run.metrics()["train"]["resumed_from_step"] in (10, 15) and audit(run)["ok"]


def test_persia_joins_again_after_such_a_restart(nodes, tmp_path):
    finish_after_a_restart(nodes, tmp_path, __file__)


def test_loopback_across_machines_is_refused_with_the_remedy(nodes, tmp_path):
    if not nodes[0].namespace:
        pytest.skip("network namespaces cannot be made here")
    command = jagline_command("train", jobs.write_job(tmp_path), "--out", tmp_path / "run")
    world = {"MASTER_ADDR": nodes[0].address, "MASTER_PORT": "29500", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    # Inside a namespace the host name leads to loopback, or to no address that can be bound.
    ranks = [node.start(command, world | {"RANK": str(r), "GLOO_SOCKET_IFNAME": ""}) for r, node in enumerate(nodes)]
    errors = "".join(finish(rank, expect=2).stderr for rank in ranks)
    assert errors.count("would listen on loopback") == 1 and "set GLOO_SOCKET_IFNAME" in errors


def test_machines_that_differ_are_refused():
    check_peers([Peer("a", "net", True, "gloo")] * 2)
    with pytest.raises(UserError, match="rank 1 on b would listen on loopback"):
        check_peers([Peer("a", "net", False, "gloo"), Peer("b", "net", True, "gloo")])
    with pytest.raises(UserError, match="only some machines see a GPU"):
        check_peers([Peer("a", "net", False, "nccl"), Peer("b", "net", False, "gloo")])
    check_local_sizes([2, 2, 1], "cpu")
    check_local_sizes([2, 2, 2, 2], "cuda")
    with pytest.raises(UserError, match="--nproc-per-node 1"):
        check_local_sizes([2, 2, 1], "cuda")


def test_a_file_system_without_flock_gets_the_remedy(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    run = RunFolder(tmp_path / "run")
    with pytest.raises(UserError, match=r"lack flock.*JAGLINE_NO_LOCK=1"), run.locked():
        pass
    monkeypatch.setenv("JAGLINE_NO_LOCK", "1")
    with run.locked():
        run.mark()
    assert run.exists


def test_only_a_wait_inside_a_step_runs_into_the_timeout(tmp_path):
    config = jobs.write_job(tmp_path, model={"name": "support.slow_rank:Head"}, train={"timeout_seconds": 3})
    arguments = ["train", config, f"publish.to={tmp_path / 'live'}", "publish.every_steps=2", "--nproc", 2]
    jagline(*arguments, "train.max_steps=1", "--out", tmp_path / "run")
    done = jagline(*arguments, "train.max_steps=3", "--out", tmp_path / "run", env={"SLOW": "load publish"})
    assert done.stderr.count("slept") == 2
    done = jagline(*arguments, "train.max_steps=5", "--out", tmp_path / "run", env={"SLOW": "step"}, expect=1)
    assert "Timed out waiting 3000ms" in done.stderr


if __name__ == "__main__":
    import torch
    import torch.distributed as dist

    from jagline.trainer.persia.ranks import join

    join()
    break_the_first_attempt(Path(os.environ["MARKS"]))
    dist.all_reduce(total := torch.ones(1))
    dist.destroy_process_group()
    sys.exit(total.item() != 2)
