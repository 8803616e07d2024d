"""A model that was chosen on a split by time goes on to learn from the newest rows."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.batches.features.transforms.derived import transforms_of, with_derived
from jagline.batches.planning.plan import DataPlan
from jagline.batches.planning.splits import Selection
from jagline.batches.sources.opening import open_source
from jagline.embeddings.checkpoint.state import StoredTables
from jagline.trainer import Predictor, evaluate, export, feature_importance, predict, train
from jagline.trainer.bundles.follower import newest_base
from jagline.trainer.engine import Engine
from jagline.trainer.runs.audit import audit
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.workloads.rows.history import rows_of_parent, rows_of_served

from support import FIXTURES, jagline
from support.drift import SMALL, drifting_rows

pytestmark = pytest.mark.slow

ROWS = pa.concat_tables(map(drifting_rows, range(10)))
LATER = drifting_rows(10, 3000)
KEYS = [*SMALL, "train.batch_size=64", "checkpoint.every_steps=4"]


def scores(model):
    return predict(model, LATER)["score"].to_numpy()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("final")
    train(None, [*KEYS, f"publish.to={folder / 'live'}"], data=ROWS, test=LATER, label="y", out=folder / "run")
    return folder


def test_it_learns_the_newest_items_and_keeps_its_validation_figures(folder, tmp_path):
    metrics = RunFolder(folder / "run").metrics()
    without = train(None, [*KEYS, "train.final_pass=false"], data=ROWS, test=LATER, label="y", out=tmp_path)
    assert metrics["valid"] == without["valid"] and "final_pass" not in without
    assert metrics["final_pass"]["rows"] == metrics["valid"]["rows"] == 600
    assert metrics["test"]["auc"] > without["test"]["auc"] + 0.01
    assert metrics["test"]["logloss"] < without["test"]["logloss"]
    run = RunFolder(folder / "run")
    assert run.best().statistics.vocabulary_rows()["item"] == run.chosen().statistics.vocabulary_rows()["item"] + 3
    assert evaluate(run.path, ROWS[-600:])["calibration"] == pytest.approx(1, abs=0.03)
    found = audit(run)
    assert found["ok"] and {(epoch["status"], epoch["rows"]) for epoch in found["final_pass"]} == {("complete", 600)}


def test_the_final_model_is_tested_exported_and_published(folder, tmp_path):
    run = folder / "run"
    assert evaluate(run, LATER)["auc"] == pytest.approx(RunFolder(run).metrics()["test"]["auc"])
    metrics = RunFolder(run).metrics()
    assert export(run, tmp_path / "bundle")["step"] == metrics["train"]["best_step"] + metrics["final_pass"]["steps"]
    for model in (tmp_path / "bundle", folder / "live"):
        np.testing.assert_allclose(Predictor.load(model).predict(LATER), scores(run), atol=1e-5)
    assert RunFolder(run).best().path.parent.parent == run / "final"


def test_a_warm_start_begins_from_the_final_model(tmp_path):
    first = train(None, SMALL, data=ROWS, test=LATER, label="y", out=tmp_path / "first")
    keys = [f"train.warm_start={tmp_path / 'first'}", "train.epochs=1"]
    child = train(None, keys, data=drifting_rows(9, seed=1), valid=LATER, out=tmp_path / "child")
    assert child["parent"]["valid"]["logloss"] == pytest.approx(first["test"]["logloss"], abs=1e-6)


def test_a_killed_pass_resumes_exactly(folder, tmp_path, monkeypatch):
    def job():
        return train(None, KEYS, data=ROWS, test=LATER, label="y", out=tmp_path)

    def dying(engine, *arguments):
        if len(list(tmp_path.glob("final/checkpoints/*-step-4"))):
            raise MemoryError
        return train_step(engine, *arguments)

    train_step = Engine.train_step
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Engine, "train_step", dying)
        patch.setattr("jagline.trainer.runs.checkpoint.free_memory", lambda: 0)  # so that each save is waited for
        job()
    run = RunFolder(tmp_path)
    assert run.best().path == run.chosen().path and run.metrics() is None
    assert audit(run)["ok"] and audit(run)["final_pass"][0]["status"] == "stopped early"
    metrics = job()
    assert {name: metrics[name] for name in ("valid", "test")}.items() <= RunFolder(folder / "run").metrics().items()
    assert (scores(tmp_path) == scores(folder / "run")).all()
    assert audit(run)["final_pass"] == audit(RunFolder(folder / "run"))["final_pass"]


def test_a_run_that_is_trained_further_makes_the_pass_anew(tmp_path):
    def job(name, steps):
        keys = [*KEYS, "train.epochs=1", f"train.max_steps={steps}", "transforms.rate={type: label_rate, of: item}"]
        train(None, keys, data=ROWS, label="y", out=tmp_path / name)
        return scores(tmp_path / name)

    early = job("continued", 2)
    assert (job("continued", 40) == job("whole", 40)).all() and (early != scores(tmp_path / "whole")).any()


def test_a_damaged_pass_falls_back_to_the_chosen_model(folder, tmp_path, capsys):
    shutil.copytree(folder / "run", tmp_path / "run")
    for path in tmp_path.glob("run/final/checkpoints/*/progress.json"):
        path.write_text("{}")
    assert evaluate(tmp_path / "run", ROWS[-600:])["auc"] == RunFolder(folder / "run").metrics()["valid"]["auc"]
    assert "final pass" in capsys.readouterr().err


def test_two_ranks_split_record_and_finish_as_one_does(folder, tmp_path):
    for name, rows in {"train": ROWS, "old": ROWS[:100]}.items():
        pq.write_table(rows, tmp_path / f"{name}.parquet", row_group_size=1000)
    shutil.copytree(folder / "live", tmp_path / "live")
    files = ["--data", tmp_path / "train.parquet", "--test", tmp_path / "old.parquet", "--label", "y"]
    done = jagline("train", *KEYS, f"publish.to={tmp_path / 'live'}", *files, "--out", tmp_path / "run", "--nproc", 2)
    assert "100 rows (100% of these rows are copies of training rows" in done.stdout
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert metrics["valid"]["rows"] == 600 and metrics["publish"]["published"] == 1
    assert audit(RunFolder(tmp_path / "run"))["ok"]
    records = [(place / "run" / "final" / "seen_rows.safetensors").read_bytes() for place in (tmp_path, folder)]
    assert records[0] == records[1]


def test_a_stored_run_and_publication_score_as_they_did_and_know_their_rows():
    stored = FIXTURES / "final_pass_format_1"
    expected = json.loads((stored / "scores.json").read_text())
    for model in ("run", "live"):
        assert predict(stored / model, stored / "rows.parquet")["score"].to_pylist() == pytest.approx(
            expected, abs=1e-6
        )
    assert audit(RunFolder(stored / "run"))["ok"]
    rows = Selection.everything(open_source(pa.concat_tables([drifting_rows(day, 20) for day in range(12)])))
    for record in (rows_of_parent(RunFolder(stored / "run").best()), rows_of_served(newest_base(stored / "live"))):
        assert DataPlan(record.unseen(rows)[0], 4096).rows == 40


def test_tallies_learn_from_the_held_out_rows_and_the_weights_stay(tmp_path):
    rng = np.random.default_rng(0)
    rows = pa.table({"shop": rng.integers(0, 40, 600), "y": rng.random(600) < 0.3})
    transforms = {"rate": {"type": "label_rate", "of": ["shop"]}, "rows": {"type": "count", "of": ["shop"]}}
    keys = ["train.epochs=2", "train.final_pass=tallies", "features.shop.type=id", f"publish.to={tmp_path / 'live'}"]
    metrics = train({"transforms": transforms}, keys, data=rows, test=rows, label="y", out=tmp_path / "run")
    assert metrics["final_pass"] == {"rows": metrics["valid"]["rows"], "epochs": 0, "steps": 0}
    run = RunFolder(tmp_path / "run")
    final = run.best()
    shops = rows.to_pandas().groupby("shop")["y"].agg(["sum", "count"])
    derived = with_derived({"shop": pa.array(shops.index)}, transforms_of(final.config, final.statistics), None)
    overall = run.chosen().statistics.arrays["transform_overall"]["rate"]
    rates = np.array(derived["rate"].to_pylist())[:, 0]
    np.testing.assert_allclose(rates, (shops["sum"] + 8 * overall) / (shops["count"] + 8), rtol=1e-6)
    assert derived["rows"].to_pylist() == shops["count"].tolist()
    before, after = (StoredTables(checkpoint.rank_folders).others() for checkpoint in (run.chosen(), final))
    assert all(after[name].equal(before[name]) for name in after if name.startswith("model/"))
    served = Predictor.load(tmp_path / "live").predict(rows)
    np.testing.assert_allclose(served, predict(run.path, rows)["score"], atol=1e-5)
    assert evaluate(run.path, rows)["logloss"] == pytest.approx(metrics["test"]["logloss"]) and audit(run)["ok"]


def test_a_stored_run_with_final_tallies_scores_as_it_did_and_has_its_held_out_rows():
    stored = FIXTURES / "final_tallies_format_1"
    expected = json.loads((stored / "scores.json").read_text())
    assert predict(stored / "run", stored / "rows.parquet")["score"].to_pylist() == pytest.approx(expected, abs=1e-6)
    assert set(feature_importance(stored / "run")["feature"].to_pylist()) >= {"shop_id", "price"}
