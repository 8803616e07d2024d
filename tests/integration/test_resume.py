"""Kill it anywhere, run it again, on any number of ranks: nothing is lost and nothing is trained twice."""

import os
import random
import shutil
import signal
import time

import pyarrow.parquet as pq
import pytest
import torch

from jagline.batches.keys.hashing import mix
from jagline.configs import UserError
from jagline.embeddings.checkpoint.state import StoredTables
from jagline.trainer import evaluate, predict, train
from jagline.trainer.runs.audit import audit
from jagline.trainer.runs.folder import RunFolder

from support import TESTS, click_rows, finish, jagline, jagline_command, jobs, start, torchrun
from support.worker import run_calls


def step_of(run):
    return max((int(checkpoint.path.name.split("-")[-1]) for checkpoint in RunFolder(run).checkpoints()), default=0)


def assert_complete(run, rows=jobs.ROWS, epochs=2):
    result = audit(RunFolder(run))
    assert (
        result["ok"]
        and [(epoch["status"], epoch["rows"]) for epoch in result["epochs"]] == [("complete", rows)] * epochs
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigkill_at_random_moments_changes_no_bit(ranks, tmp_path):
    tables = {
        "user_id": {"encoding": "dynamic", "size": 30},
        "city": {"sharding": "data_parallel"},
        "item_id": {"sharding": "row_wise"},
    }
    config = jobs.write_job(
        tmp_path,
        data={"valid_ratio": 0.1},
        features={"a_number": {"type": "number"}},
        embedding={"optimizer": {"name": "adam"}, "tables": tables},
        model={"name": "mlp", "hidden": [16], "dropout": 0.3, "batch_norm": True},
        train={"epochs": 4, "warmup_steps": 10, "decay": "cosine", "eval_every_steps": 9},
        checkpoint={"every_steps": 2},
    )
    command = ["train", config, "--nproc", ranks, "--out"]
    broken = tmp_path / "broken"
    rng = random.Random(ranks)
    jagline(*command, tmp_path / "whole")
    for during_save in (True, False, True) if ranks == 1 else (False, True):
        target = step_of(broken) + rng.randint(5, 20)
        process = start(jagline_command(*command, broken))
        jobs.wait_for(lambda target=target: step_of(broken) >= target, process)
        time.sleep(rng.random() * 0.05)
        jobs.wait_for(lambda saving=during_save: not saving or any(broken.glob("checkpoints/*.partial")), process)
        process.kill()
        finish(process, expect=-signal.SIGKILL)
        assert audit(RunFolder(broken))["ok"], "lost work must leave no accepted receipt"
    killed_at = step_of(broken)
    jagline(*command, broken)
    whole, resumed = (RunFolder(tmp_path / name) for name in ("whole", "broken"))
    assert 0 < killed_at == resumed.metrics()["train"]["resumed_from_step"] < resumed.metrics()["train"]["steps"]
    assert predict(broken, tmp_path / "data").equals(predict(whole.path, tmp_path / "data"))
    assert resumed.latest().progress.history == whole.latest().progress.history
    assert resumed.metrics()["tables"] == whole.metrics()["tables"]
    assert_complete(broken, 1080, 4)


@pytest.fixture(scope="module")
def elastic(tmp_path_factory):
    """Three jobs, each carried through 1, 3, 2 and 1 ranks under changing sharding, and one also through 1, 2 and 3."""
    folder = tmp_path_factory.mktemp("elastic")
    spied = jobs.write_job(folder / "spied")
    settings = {
        "data": {"window_rows": 4096, "shuffle": False},
        "features": {"a_number": {"type": "number"}},
        "model": {"name": "support.heads:Tiny"},
    }
    settings["train"] = {"optimizer": {"name": "sgd", "lr": 0.1}}
    exact = jobs.write_job(
        folder / "exact",
        **settings,
        embedding={
            "optimizer": {"name": "adam", "eps": 1e-4},
            "tables": {"user_id": {"encoding": "dynamic", "sharding": "auto"}},
        },
    )
    evicting = jobs.write_job(
        folder / "evicting",
        **settings | {"train": {"batch_size": 4}},
        embedding={"tables": {"user_id": {"encoding": "dynamic", "size": 18}}},
    )
    stages = [
        (1, 7, "table_wise", 10),
        (3, 19, "row_wise", None),
        (2, 31, "column_wise", 20),
        (1, 40, "data_parallel", None),
        (3, 48, "auto", 30),
    ]
    for number, (ranks, steps, sharding, evicting_steps) in enumerate(stages):
        keys = [f"train.max_steps={steps}", f"embedding.sharding={sharding}"]
        calls = [["train", [config, keys], {"out": config.parent / "run"}] for config in (spied, exact)]
        if evicting_steps:
            calls.append(["train", [evicting, [f"train.max_steps={evicting_steps}"]], {"out": evicting.parent / "run"}])
        run_calls(ranks, folder, calls, env={"SPY_LOG": str(folder / f"stage{number}")})
    return folder


def test_every_row_reaches_the_model_once_per_epoch_across_world_sizes(elastic):
    steps = [step for stage in range(5) for step in jobs.spied_rows(elastic / f"stage{stage}")]
    assert [len(step) for step in steps] == [50] * 48
    for epoch in (steps[:24], steps[24:]):
        assert sorted(row for step in epoch for row in step) == list(range(1, jobs.ROWS + 1))
    assert steps[:7] != steps[24:31]
    assert_complete(elastic / "spied" / "run")


def test_weights_and_adams_state_survive_every_change_of_sharding(elastic):
    folder = elastic / "exact"
    train(folder / "job.yaml", out=folder / "whole")
    scores = [torch.tensor(predict(folder / name, folder / "data")["score"].to_numpy()) for name in ("run", "whole")]
    torch.testing.assert_close(*scores, atol=1e-5, rtol=0)


def test_dynamic_rows_follow_a_dictionary_through_eviction_and_more_ranks(elastic):
    users = click_rows(jobs.ROWS)["user_id"].to_numpy().astype("uint64")
    last_used = {}
    for step in range(1, 31):
        ranks = (step + 9) // 10

        def trim(ranks=ranks, last_used=last_used):
            for rank in range(ranks):
                owned = sorted(
                    (used, user)
                    for user, used in last_used.items()
                    if int(mix(users[:1] * 0 + user)[0]) % ranks == rank
                )
                for _, user in owned[: -(18 // ranks)]:
                    del last_used[user]

        trim()
        last_used |= dict.fromkeys(users[4 * step - 4 : 4 * step].tolist(), step)
        trim()
    run = RunFolder(elastic / "evicting" / "run")
    shards = list(StoredTables(run.latest().rank_folders).shards("user_id"))
    assert {
        user: used
        for s in shards
        for user, used in zip(s.tensors["ids"].tolist(), s.tensors["recency"].tolist(), strict=True)
    } == last_used
    figures = run.metrics()["tables"]["user_id"]
    assert figures["evicted"] > 20 and 0 < figures["hit_rate"] < 1 and figures["occupancy"] == len(last_used) / 18


@pytest.mark.parametrize(("name", "ranks"), [("SIGTERM", 2), ("SIGINT", 1)])
def test_a_signal_saves_all_that_was_trained(name, ranks, tmp_path):
    config = jobs.write_job(tmp_path, checkpoint={"every_steps": None})
    environment = {"SPY_LOG": str(tmp_path / "log"), "SPY_ACTION": f"{name}@8:{ranks - 1}"}
    done = jagline(
        "train", config, "--out", tmp_path / "run", "--nproc", ranks, env=environment, expect=128 + signal.Signals[name]
    )
    assert done.stderr.count("Run the same command again") == 1 and "Traceback" not in done.stderr
    assert 8 <= step_of(tmp_path / "run") == len(jobs.spied_rows(tmp_path / "log")) <= 11
    train(config, out=tmp_path / "run")
    assert_complete(tmp_path / "run")


def test_torchrun_restarts_a_job_whose_rank_died(tmp_path):
    config = jobs.write_job(tmp_path)
    arguments = ["--max-restarts", 1, "-m", "jagline.trainer", "train", config, "--out", tmp_path / "run"]
    torchrun(2, *arguments, env={"SPY_ACTION": "SIGKILL@18:1"})
    assert RunFolder(tmp_path / "run").metrics()["train"]["resumed_from_step"] in (10, 15)
    assert_complete(tmp_path / "run")


def test_a_finished_run_says_so_and_more_epochs_continue_it(tmp_path, capsys):
    config = jobs.write_job(tmp_path, checkpoint={"every_steps": None, "every_minutes": 1e-9, "keep": 3})
    first = train(config, ["train.epochs=1"], out=tmp_path / "run")
    assert [checkpoint.progress.step for checkpoint in RunFolder(tmp_path / "run").checkpoints()] == [24, 23, 22]
    assert train(config, ["train.epochs=1"], out=tmp_path / "run") == first
    assert "already finished" in capsys.readouterr().err
    moved = shutil.move(tmp_path / "data", tmp_path / "moved")
    os.utime(moved / "0.parquet", (0, 0))
    more = train(tmp_path / "run" / "config.yaml", ["train.epochs=2"], data=moved, out=tmp_path / "run")["train"]
    assert (more["resumed_from_step"], more["steps"]) == (24, 48)
    assert_complete(tmp_path / "run")


def test_more_steps_continue_a_run_past_the_epochs_that_were_inferred(tmp_path):
    config = jobs.write_job(tmp_path, train={"epochs": None})
    assert [
        train(config, [f"train.max_steps={steps}"], out=tmp_path / "run")["train"]["steps"] for steps in (3, 30, "null")
    ] == [3, 30, 72]


def test_a_run_of_format_1_opens_and_continues(tmp_path, monkeypatch):
    """Users have such runs. Never write this fixture anew: add one for each new format."""
    monkeypatch.chdir(shutil.copytree(TESTS / "fixtures" / "run_format_1", tmp_path / "copy"))
    expected = pq.read_table("scores.parquet")["score"].to_numpy()
    assert predict("run", "rows.parquet")["score"].to_numpy() == pytest.approx(expected, abs=1e-6)
    assert evaluate("run", "rows.parquet")["rows"] == 300 and audit(RunFolder("run"))["ok"]
    assert train("run/config.yaml", ["train.max_steps=null"], out="run")["train"]["resumed_from_step"] == 7
    assert_complete("run", 270)
    with pytest.raises(UserError, match="changed"):
        train("run/config.yaml", ["train.seed=3"], out="run")
