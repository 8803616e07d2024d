"""`jagline doctor --gpu`, as far as it applies on a CPU."""

import json
from dataclasses import replace

import pytest

from jagline.configs import UserError
from jagline.trainer.selfcheck import checks, runner
from jagline.trainer.selfcheck.catalog import checks_for

from support import jagline

# The parity tests train under these shardings, and compiling takes most of a minute.
SKIPPED = ("compile", "table_wise", "column_wise", "sgd", "adagrad")


def test_the_checks_pass_on_one_rank_and_on_two():
    output = jagline("doctor", "--gpu", *(f"--skip={word}" for word in SKIPPED)).stdout
    passed = {
        line[7:].partition("  ")[0] + " " + line[15:45].strip() for line in output.splitlines() if line[:2] == "ok"
    }
    common = ["adam row_wise", "adam data_parallel", "long sequences", "dynamic tables", "fp16 tables", "bf16"]
    expected = {f"cpu x{ranks} {name}" for ranks in (1, 2) for name in [*common, "resume", "publish"]}
    assert passed == expected | {"cpu x1 export"} and "say nothing about GPUs" in output


def test_a_wrong_update_fails_even_the_most_lenient_checks(tmp_path, monkeypatch):
    monkeypatch.setattr(checks.logging.getLogger("jagline"), "handlers", [])
    checker = checks.Checker(tmp_path, "cpu")
    for check in checks_for("cpu", 1):
        if check.name in ("fp16 tables", "bf16"):
            assert not checker.run(replace(check, keys=(*check.keys, "embedding.optimizer.lr=0.001")))[0]


def test_a_crash_fails_its_own_check_and_the_rest_still_run(monkeypatch, capsys):
    ran = []

    def launch(ranks, arguments):
        folder = runner.Path(arguments[-1])
        for name in json.loads((folder / "request.json").read_text())["checks"]:
            if name == "bf16":
                return 139
            ran.append(name)
            with (folder / "results").open("a") as results:
                print(name != "resume", file=results)
        return 0

    monkeypatch.setattr(runner, "launch", launch)
    monkeypatch.setattr(runner, "_gpu_count", lambda: 1)
    assert runner.run_checks() == 2
    assert ran == [check.name for check in checks_for("cuda", 1) if check.name != "bf16"]
    assert "FAILED cuda x1  bf16" in capsys.readouterr().out
    with pytest.raises(UserError, match="Did you mean 'compile'"):
        runner.run_checks(["compiel"])
