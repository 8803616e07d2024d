"""No command destroys what it did not write, and readers see one whole checkpoint."""

import errno
import json
import os
import shutil
import signal
import stat
import sys
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from jagline.batches.sources.opening import open_source
from jagline.configs.common.errors import UserError
from jagline.trainer import Callback, Predictor, export, predict, prepare, train
from jagline.trainer.runs.files import scratch, write_file
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.table_files import check_table, write_table

from support import click_rows, finish, jagline_command, start
from support.forms import read_all
from support.serving import CONFIG, train_small, wait_until

ROWS = click_rows(40, 1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained on a relative path, whose file has a column `score` as a file of scores does."""
    folder = tmp_path_factory.mktemp("outputs")
    pq.write_table(click_rows(256).append_column("score", pa.array([1.0] * 256)), folder / "train.parquet")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train_small(folder / "run", "data.ignore=[score]", data="train.parquet", label="clicked")
    return folder / "run"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_export_replaces_the_bundle_and_keeps_all_else(run, tmp_path):
    bundle = tmp_path / "bundle"
    export(run, bundle)
    first = Predictor.load(bundle).id
    export(run, bundle)
    shutil.copytree(run, bundle / "run")
    (bundle / "notes.txt").write_text("mine")
    mine = contents(bundle / "run")
    export(bundle / "run", bundle, "int8")
    assert contents(bundle / "run") == mine and (bundle / "notes.txt").read_text() == "mine"
    assert Predictor.load(bundle).id != first and json.loads((bundle / "bundle.json").read_text())["dtype"] == "int8"
    assert os.listdir(tmp_path) == ["bundle"]
    for out in (run / "checkpoints" / "new", run, run.parent):
        with pytest.raises(UserError, match=r"part of a run|holds something else"):
            export(run, out)


def test_predict_replaces_only_scores(run, tmp_path):
    os.mkfifo(tmp_path / "pipe.csv")
    pq.write_table(ROWS, tmp_path / "other.parquet")
    (tmp_path / "link.parquet").symlink_to(run.parent / "train.parquet")
    before = contents(run.parent)
    for out, cause in {
        run.parent / "train.parquet": "the run's input files",
        tmp_path / "link.parquet": "the run's input files",
        run / "metrics.json": "part of a run",
        run / "scores" / "valid.parquet": "part of a run",
        tmp_path / "pipe.csv": "a pipe",
        tmp_path / "other.parquet": "is not a file of scores",
        tmp_path / "scores.xlsx": "Cannot write the format",
        tmp_path / "scores.parquet.gz": "Cannot write the format",
        Path("s3://bucket/scores.csv"): "not a URI",
        "ftp://127.0.0.1/scores.csv": "cannot lie at ftp://",
    }.items():
        with pytest.raises(UserError, match=cause):
            predict(run, ROWS, out)
    assert contents(run.parent) == before and stat.S_ISFIFO((tmp_path / "pipe.csv").stat().st_mode)
    (tmp_path / "latest.tsv.gz").symlink_to("day.tsv.gz")
    for _ in range(2):
        predict(run, ROWS, tmp_path / "latest.tsv.gz", keep=["city"])
    assert (tmp_path / "latest.tsv.gz").is_symlink()
    np.testing.assert_allclose(pd.read_csv(tmp_path / "day.tsv.gz", sep="\t")["score"], predict(run, ROWS)["score"])


def test_json_keeps_every_score_or_is_refused(run, tmp_path):
    rows = ROWS.append_column("row", [range(len(ROWS))])
    assert len(set(rows["user_id"].to_pylist())) < len(rows)
    with pytest.raises(UserError, match=r"several rows have .* in 'user_id'"):
        predict(run, rows, tmp_path / "scores.json")
    assert not os.listdir(tmp_path)
    predict(run, rows, tmp_path / "scores.json", keep=["row"])
    written = json.loads((tmp_path / "scores.json").read_text())["predictions"]
    assert list(written.values()) == predict(run, rows)["score"].to_pylist()


READERS = {
    "a.parquet": pd.read_parquet,
    "a": pd.read_parquet,
    "a.orc": pd.read_orc,
    "a.feather": pd.read_feather,
    "a.CSV": pd.read_csv,
    "a.csv.gz": pd.read_csv,
    "a.csv.bz2": pd.read_csv,
    "a.csv.xz": pd.read_csv,
    "a.csv.zst": lambda path: duckdb.read_csv(str(path), all_varchar=True).df(),
    "a.tsv": lambda path: pd.read_csv(path, sep="\t"),
    "a.jsonl": lambda path: pd.read_json(path, lines=True),
    "a.ndjson.gz": lambda path: pd.read_json(path, lines=True),
    "a.json": pd.read_json,
}


@pytest.mark.parametrize("name", READERS)
def test_tables_are_written_as_the_name_says(name, tmp_path):
    table = pa.table({"who": ['é,\t"x"', "b"], "items": [[1, 2**60], []], "score": [0.25, float("nan")]})
    write_table(tmp_path / name, [table, table[:0], table])
    read = READERS[name](tmp_path / name)
    assert list(read["who"]) == table["who"].to_pylist() * 2
    assert [json.loads(cell) if isinstance(cell, str) else list(cell) for cell in read["items"]] == [[1, 2**60], []] * 2
    np.testing.assert_array_equal(read["score"].astype(float), [0.25, np.nan] * 2)
    check_table(tmp_path / name, [], "score", "scores")
    with pytest.raises(UserError, match="is not lists"):
        check_table(tmp_path / name, [], "scores", "lists")


@pytest.mark.parametrize("attributes", [True, False])
@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
def test_only_an_unchanged_output_of_ours_is_replaced(tmp_path, monkeypatch, name, attributes):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    if not attributes:
        monkeypatch.setattr(os, "setxattr", unsupported)
    out = tmp_path / name
    table = pa.table({"item": [1], "vector": [0.5]})
    users_write = pq.write_table if name == "a.parquet" else pyarrow.csv.write_csv
    for _ in range(2):
        write_table(out, [table])
        check_table(out, [], "vector", "vectors")
    for path in (out, tmp_path / f"mine-{name}"):
        users_write(table.set_column(1, "vector", [[0.25]]), path)
        with pytest.raises(UserError, match="is not vectors that jagline wrote"):
            check_table(path, [], "vector", "vectors")


@pytest.mark.parametrize("name", ["a.csv", "a.tsv.gz", "a.parquet", "a.jsonl"])
def test_no_text_starts_a_formula_and_all_reads_back(tmp_path, name):
    texts = ["=1+1", "+1", "-1+1", "@SUM(1,1)", "'=1", "''@x", "'tis", "a=1", "\uff1d1"]
    table = pa.table({"=id": texts, "coded": pa.array(texts).dictionary_encode(), "n": range(-4, 5)})
    write_table(tmp_path / name, [table])
    assert read_all(open_source(tmp_path / name)).to_pydict() == table.to_pydict()
    if "sv" in name:
        cells = pd.read_csv(tmp_path / name, sep="," if "csv" in name else "\t", header=None)
        assert not any(cell[0] in "=+-@\uff1d" for cell in [*cells[0], *cells[1]]) and cells[2][1] == "-4"
    else:
        assert list(READERS[name](tmp_path / name)["=id"]) == texts


def test_a_uri_never_becomes_a_folder(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    uri = Path("s3://bucket/out")
    log = pa.table({"u": [1, 1, 2, 2], "i": [1, 2, 2, 1], "t": [1, 2, 3, 4]})
    for command in (
        lambda: train(CONFIG, data=ROWS, label="clicked", out=uri),
        lambda: train(CONFIG, {"publish.to": str(uri)}, data=ROWS, label="clicked", out="run"),
        lambda: export(run, uri),
        lambda: prepare(events=log, user="u", item="i", time="t", out=uri),
    ):
        with pytest.raises(UserError, match="not a URI"):
            command()
        assert not os.listdir()


def test_the_next_command_clears_what_a_killed_one_left(tmp_path):
    script = (
        "import os, sys; from pathlib import Path; from jagline.trainer.runs.files import scratch\n"
        "with scratch(Path(sys.argv[1], 'a')), scratch(Path(sys.argv[1], 'b'), True): os.kill(os.getpid(), 9)"
    )
    (tmp_path / ".mine.partial").write_text("mine")
    with scratch(tmp_path / "c") as live:
        finish(start([sys.executable, "-P", "-c", script, tmp_path]), -signal.SIGKILL)
        assert len(os.listdir(tmp_path)) == 4
        write_file(tmp_path / "c", "new")
        assert set(os.listdir(tmp_path)) == {"c", live.name, ".mine.partial"}


def test_a_checkpoint_in_use_outlives_pruning(tmp_path):
    class Reader(Callback):
        def after_step(self, state):
            if state.progress.step == 3:
                self.held = RunFolder(state.folder).best()

    keys = ["checkpoint.every_steps=1", "checkpoint.keep=1"]
    train(CONFIG, keys, out=tmp_path, data=click_rows(512), label="clicked", callbacks=[reader := Reader()])
    assert reader.held.damage() is None and len(RunFolder(tmp_path).checkpoints()) == 2


def test_export_and_predict_beside_a_live_trainer_which_is_then_killed(tmp_path):
    pq.write_table(click_rows(256), data := tmp_path / "train.parquet")
    write_file(config := tmp_path / "config.yaml", json.dumps(CONFIG))
    train(config, out=(run := tmp_path / "run"), data=data, label="clicked")
    keys = ["train.epochs=100000", "checkpoint.every_steps=1", "checkpoint.keep=1"]
    trainer = start(jagline_command("train", config, *keys, "--data", data, "--label", "clicked", "--out", run))
    try:
        wait_until(lambda: RunFolder(run).latest(tensors=False).progress.step > 4)
        steps = set()
        for _ in range(3):
            steps.add(export(run, tmp_path / "bundle")["step"])
            assert len(predict(run, ROWS)) == len(ROWS)
        assert len(steps) > 1
    finally:
        trainer.kill()
    finish(trainer, -signal.SIGKILL)
    assert not (run / "metrics.json").exists()
