"""Each fault gets a clear message, and loses nothing."""

import json
import pickle
import shutil
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.configs import UserError
from jagline.trainer import predict, train
from jagline.trainer.runs.audit import audit
from jagline.trainer.runs.files import checksum
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.sealed_folder import sealed

from support import finish, jagline, jagline_command, jobs, start, with_a_full_disk
from support.worker import run_calls


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A run stopped at step 12, and the scores that it reaches unbroken."""
    folder = tmp_path_factory.mktemp("faults")
    config = jobs.write_job(folder)
    train(config, out=folder / "whole")
    train(config, ["train.max_steps=12"], out=folder / "run")
    return folder, predict(folder / "whole", folder / "data")


@pytest.fixture
def job(original, tmp_path):
    shutil.copytree(original[0] / "run", tmp_path / "run")
    shutil.copytree(original[0] / "data", tmp_path / "data")

    class Job:
        run = tmp_path / "run"
        data = tmp_path / "data"
        arguments = ("train", original[0] / "job.yaml", "--data", data, "--out", run)

        def resume(self, *keys):
            return train(original[0] / "job.yaml", keys, data=self.data, out=self.run)

        def ends_like_the_unbroken_run(self, resumed_from):
            assert self.resume()["train"]["resumed_from_step"] == resumed_from
            assert predict(self.run, self.data).equals(original[1]) and audit(RunFolder(self.run))["ok"]

    return Job()


def flip(path, place=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if place is None else place] ^= 4
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage", [flip, lambda path: path.write_bytes(path.read_bytes()[:-20])], ids=["flipped", "truncated"]
)
@pytest.mark.parametrize(
    "name", ["rank-0/*.distcp", "rank-0/.metadata", "progress.json", "manifest.json", "encoders.*"]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(job, name, damage, capsys):
    damage(next(RunFolder(job.run).latest().path.glob(name)))
    job.ends_like_the_unbroken_run(resumed_from=10)
    assert "step-12 is damaged" in capsys.readouterr().err


def test_with_every_checkpoint_damaged_the_job_refuses_to_start_over(job):
    for path in job.run.glob("checkpoints/*/rank-0/*.distcp"):
        flip(path)
    with pytest.raises(UserError, match="no whole checkpoint"):
        job.resume()
    assert len(RunFolder(job.run).checkpoints()) == 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_full_disk_leaves_the_earlier_checkpoints_whole(job, ranks):
    done = jagline(*job.arguments, "--nproc", ranks, preexec_fn=with_a_full_disk, expect=2)
    assert done.stderr.count("Error: Cannot save a checkpoint") == 1 and "File too large" in done.stderr
    assert "Traceback" not in done.stderr and not list(job.run.glob("checkpoints/*.partial"))
    job.ends_like_the_unbroken_run(resumed_from=12)


def test_changed_files_and_keys_are_named(job):
    with pytest.raises(UserError, match=r"embedding\.dim was 8 and is now 16"):
        job.resume("embedding.dim=16")
    with pytest.raises(UserError, match=r"train\.batch_size was 50 and is now None"):
        job.resume("train.batch_size=null")
    table = pq.read_table(job.data / "1.parquet")
    original = (job.data / "1.parquet").read_bytes()
    pq.write_table(table, job.data / "3.parquet")
    with pytest.raises(UserError, match=r"3\.parquet is new"):
        job.resume()
    (job.data / "3.parquet").unlink()
    pq.write_table(table.set_column(0, "user_id", pa.array([39])), job.data / "1.parquet")
    with pytest.raises(UserError, match=r"1\.parquet is gone; .*1\.parquet is new"):
        job.resume()
    (job.data / "1.parquet").write_bytes(original)
    train(job.arguments[1], ["train.max_steps=1"], data=job.data, out=job.run.with_name("here"))
    flip(job.data / "1.parquet", 30)
    with pytest.raises(UserError, match=r"1\.parquet has other content"):
        train(job.arguments[1], data=job.data, out=job.run.with_name("here"))
    (job.data / "1.parquet").write_bytes(original)
    job.ends_like_the_unbroken_run(resumed_from=12)


def test_a_second_job_is_refused_and_a_dead_one_does_not_block(job):
    first = start(jagline_command(*job.arguments), env={"SPY_ACTION": "SIGSTOP@1:0"})
    try:
        jobs.wait_for(lambda: f"process {first.pid} " in (job.run / ".lock").read_text(), first)
        with pytest.raises(UserError, match=f"Another job \\(process {first.pid} "):
            job.resume()
    finally:
        first.kill()
        finish(first, expect=None)
    job.ends_like_the_unbroken_run(resumed_from=12)


def test_an_unreadable_row_group_fails_or_is_skipped_with_a_receipt(tmp_path):
    config = jobs.write_job(tmp_path, train={"epochs": 1})
    path = tmp_path / "data" / "0.parquet"
    flip(path, pq.read_metadata(path).row_group(1).column(0).data_page_offset + 100)
    with pytest.raises(UserError, match=r"(?i)row group 1.*0\.parquet|0\.parquet.*row group 1"):
        train(config, out=tmp_path / "run")
    (metrics,) = run_calls(
        2,
        tmp_path,
        [["train", [config, ["data.on_error=skip"]], {"out": tmp_path / "run"}]],
        env={"SPY_LOG": str(tmp_path / "log")},
    )
    assert sorted(row for step in jobs.spied_rows(tmp_path / "log") for row in step) == [
        *range(1, 251),
        *range(501, 1201),
    ]
    result = audit(RunFolder(tmp_path / "run"))
    assert result["ok"] and (metrics["train"]["rows"], result["epochs"][0]["rows"], result["epochs"][0]["skipped"]) == (
        950,
        950,
        250,
    )


@pytest.mark.parametrize(
    ("action", "code", "cause"),
    [("raise", 1, "ZeroDivisionError: the planted fault"), ("SIGKILL", 137, "Rank 1 was ended by SIGKILL")],
)
def test_a_failure_on_one_rank_ends_all_and_shows_the_first_cause(job, action, code, cause, tmp_path):
    environment = {"SPY_ACTION": f"{action}@2:1", "SPY_LOG": str(tmp_path / "log")}
    done = jagline(*job.arguments, "--nproc", 3, env=environment, expect=code)
    assert time.time() - (tmp_path / "log.1").stat().st_mtime < 30
    assert done.stderr.count(cause) == 1 and done.stderr.count("Traceback") == (action == "raise")
    job.ends_like_the_unbroken_run(resumed_from=12)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def reseal(checkpoint):
    manifest = checkpoint.manifest | {
        "files": {name: checksum(checkpoint.path / name) for name in checkpoint.manifest["files"]}
    }
    (checkpoint.path / "manifest.json").write_text(json.dumps(sealed(manifest)))


def test_loading_a_run_executes_nothing_from_it(job, tmp_path, monkeypatch):
    checkpoint = RunFolder(job.run).latest()
    proof = tmp_path / "executed"
    (checkpoint.path / "rank-0" / ".metadata").write_bytes(pickle.dumps(Payload(proof)))
    reseal(checkpoint)
    with pytest.raises(UserError, match="Refusing to read"):
        predict(job.run, job.data)
    monkeypatch.chdir(tmp_path)
    (job.run / "evil.py").write_text(f"open({str(proof)!r}, 'w')")
    config = checkpoint.path / "config.yaml"
    config.write_text(config.read_text().replace("support.heads:Spy", "run.evil:Head"))
    reseal(checkpoint)
    with pytest.raises(UserError, match="a file inside the run"):
        predict(job.run, job.data)
    assert not proof.exists()


def test_a_newer_format_is_refused(job):
    checkpoint = RunFolder(job.run).latest()
    (checkpoint.path / "manifest.json").write_text(json.dumps(sealed(checkpoint.manifest | {"format": 99})))
    with pytest.raises(UserError, match="newer jagline"):
        job.resume()
