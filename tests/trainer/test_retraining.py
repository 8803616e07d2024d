"""Retraining day after day serves the better model, and nothing else replaces it."""

import json
import shutil
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from jagline.batches import StreamProducer
from jagline.configs import UserError
from jagline.trainer import Predictor, train
from jagline.trainer.bundles.follower import entries
from jagline.trainer.runs.audit import audit
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.sealed_folder import sealed

from support import free_port
from support.drift import SMALL, drifting_rows, relabelled

pytestmark = pytest.mark.slow

BROKEN = {5: np.random.default_rng(0).permutation, 10: lambda labels: 1 - labels}
MEMORISING = [*SMALL, "train.batch_size=64", "train.patience=null", "embedding.min_count=1"]


def auc(model, rows):
    return roc_auc_score(rows["y"], Predictor.load(model).predict(rows))


@pytest.mark.parametrize("start", ["cold", "warm"])
@pytest.mark.parametrize("window", [14, 4], ids=["growing", "rolling"])
def test_fourteen_days_of_drift_with_two_broken_days(window, start, tmp_path):
    """A broken day is mended by the next morning. Each model is tried on fresh rows of the day after."""
    live = tmp_path / "live"
    yesterday = None
    for day in range(14):
        past = [drifting_rows(earlier) for earlier in range(max(day - window + 1, 0), day)]
        today = relabelled(drifting_rows(day), BROKEN.get(day, np.asarray))
        keys = [*SMALL, f"publish.to={live}"]
        if start == "warm" and day:
            keys.append(f"train.warm_start={tmp_path / str(day - 1)}")
        metrics = train(None, keys, data=pa.concat_tables([*past, today]), label="y", out=tmp_path / str(day))
        assert bool(metrics["publish"]["final_held_back"]) == (day in BROKEN), (day, metrics["publish"])
        fresh = drifting_rows(day + 1, 4000, seed=1)
        served = Predictor.load(live)
        if yesterday:
            now, before = (roc_auc_score(fresh["y"], model.predict(fresh)) for model in (served, yesterday))
            assert now > before - 0.02, day
        yesterday = served
    assert auc(live, fresh) > max(auc(tmp_path / str(day), fresh) for day in range(14)) - 0.01


def timeless(rows, seed):
    """Rows of one unchanging world, with a tag by which a model can memorise them."""
    liking, appeal = np.random.default_rng(0).normal(size=(2, 200))
    rng = np.random.default_rng(seed)
    user, item, tag = (rng.integers(0, top, rows) for top in (200, 200, 5000))
    ids = {name: [f"{name}{n}" for n in drawn] for name, drawn in {"user": user, "item": item, "tag": tag}.items()}
    return pa.table({**ids, "y": (liking[user] + appeal[item] + rng.logistic(size=rows) > 0).astype(int)})


def as_an_earlier_release_stored_them(run, live):
    (run / "seen_rows.safetensors").unlink()
    (base,) = [entry.path for entry in entries(live)]
    manifest = json.loads((base / "bundle.json").read_text())
    del manifest["files"]["seen_rows.safetensors"]
    (base / "seen_rows.safetensors").unlink()
    (base / "bundle.json").write_text(json.dumps(sealed(manifest)))


@pytest.mark.parametrize("stored", ["today", "earlier, with its files", "earlier, from memory"])
def test_the_served_model_and_the_parent_are_not_judged_on_their_training_rows(stored, tmp_path):
    def job(name, data, *keys):
        return train(None, [*MEMORISING, f"publish.to={live}", *keys], data=data, label="y", out=tmp_path / name)

    live = tmp_path / "live"
    old = timeless(4000, 1)
    new = timeless(3000, 2)
    pq.write_table(old, tmp_path / "old.parquet")
    job("old", old if "memory" in stored else tmp_path / "old.parquet", "data.split=random")
    if stored != "today":
        as_an_earlier_release_stored_them(tmp_path / "old", live)
    shutil.copytree(live, tmp_path / "before")
    grown = pa.concat_tables([new, old])
    assert job("broken", relabelled(grown, np.random.default_rng(0).permutation))["publish"]["final_held_back"]
    assert job("cold", grown)["publish"]["final_held_back"] is None
    assert auc(live, timeless(5000, 3)) > auc(tmp_path / "before", timeless(5000, 3))
    warm = job("warm", grown, f"train.warm_start={tmp_path / 'old'}", "data.split=content")
    if "memory" in stored:
        assert not warm["parent"]["kept"] and "the parent may have trained on" in warm["caveats"]["valid"][0]
    else:
        validated = pq.read_table(tmp_path / "warm" / "scores" / "valid.parquet")["row"].to_numpy()
        trained = np.setdiff1d(np.arange(4000), pq.read_table(tmp_path / "old" / "scores" / "valid.parquet")["row"])
        assert len(validated) > 200 and not np.isin(validated - 3000, trained).any()


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    folder = tmp_path_factory.mktemp("good")
    train(None, [*SMALL, f"publish.to={folder / 'live'}"], data=drifting_rows(0, 3000), label="y", out=folder / "run")
    return folder / "live"


@pytest.fixture
def offer(good, tmp_path):
    """Runs a job that publishes over the good model. Gives its metrics, and whether that model is still served."""
    live = shutil.copytree(good, tmp_path / "live")

    def job(rows, *keys, name="run", label="y"):
        before = entries(live)
        metrics = train(None, [*SMALL, f"publish.to={live}", *keys], data=rows, label=label, out=tmp_path / name)
        return metrics, entries(live) == before

    return job


def test_a_job_without_validation_rows_holds_some_out_and_then_trains_on_them(offer, tmp_path):
    rows = drifting_rows(1, 3000).drop_columns("at").append_column("at", pa.nulls(3000, pa.timestamp("s")))
    assert offer(relabelled(rows, lambda labels: 1 - labels), "data.valid_ratio=0", name="reversed")[1]
    metrics, stays = offer(drifting_rows(1, 3000), "data.valid_ratio=0")
    assert not stays and metrics["train"]["rows"] // 3 + metrics["final_pass"]["rows"] == 3000


def test_a_model_that_leaks_its_label_is_held_back_until_the_user_accepts_that(offer):
    def leaking(day):
        rows = drifting_rows(day, 3000)
        return rows.append_column("paid", [rows["y"].to_numpy() * 9.5])

    metrics, stays = offer(leaking(1))
    assert stays and "'paid' may leak" in metrics["publish"]["final_held_back"]
    assert not offer(leaking(1), "publish.hold_back=false")[1]
    assert "leak" not in str(offer(leaking(2), name="next")[0]["publish"]["final_held_back"])


@pytest.mark.parametrize("other", ["label", "type", "positive", "workload"])
def test_a_model_of_another_task_is_refused_before_training(other, offer, tmp_path):
    rows = drifting_rows(1)
    with pytest.raises(UserError, match=r"The model in .*live (predicts 'y'|is a model of another kind)"):
        if other == "workload":
            log = pa.table({"u": np.arange(600) % 50, "i": rows["item"], "t": rows["at"]})
            keys = [f"publish.to={tmp_path / 'live'}"]
            train(None, keys, events=log, user="u", item="i", time="t", out=tmp_path / "run")
        elif other == "label":
            offer(rows.rename_columns({"y": "bought"}), label="bought")
        else:
            offer(rows, "tasks.y.type=regression" if other == "type" else "tasks.y.positive=0")
    assert not RunFolder(tmp_path / "run").checkpoints()


def test_a_finished_run_is_judged_and_published_or_refused(offer, tmp_path):
    rows = drifting_rows(1, 3000)
    for name, data, keys in [
        ("good", rows, []),
        ("reversed", relabelled(rows, lambda labels: 1 - labels), []),
        ("unjudged", rows, ["data.valid_ratio=0"]),
    ]:
        train(None, [*SMALL, *keys], data=data, label="y", out=tmp_path / name)
    assert offer(relabelled(rows, lambda labels: 1 - labels), name="reversed")[1]
    with pytest.raises(UserError, match="no validation rows on which to compare"):
        offer(rows, "data.valid_ratio=0", name="unjudged")
    assert not offer(rows, name="good")[1]
    assert auc(tmp_path / "live", rows) == pytest.approx(auc(tmp_path / "good", rows))
    assert offer(rows, name="good")[1], "a second call has nothing to do"


@pytest.mark.parametrize("broken", ["no", "from the start", "from the middle"])
def test_a_stream_is_judged_on_rows_before_it_trains_on_them(broken, offer, tmp_path):
    address = f"flight://127.0.0.1:{free_port()}"
    batches = [drifting_rows(1, 1000, seed) for seed in range(12)]
    for place in {"no": [], "from the start": range(12), "from the middle": range(7, 12)}[broken]:
        batches[place] = relabelled(batches[place], lambda labels: 1 - labels)

    def produce():
        with StreamProducer(address, connect_timeout=60) as producer:
            for batch in batches:
                producer.send(batch)

    thread = threading.Thread(target=produce, daemon=True)
    thread.start()
    keys = ["train.epochs=1", "train.batch_size=100", "publish.every_steps=25", "data.stream.sample_rows=1000"]
    live = tmp_path / ("its own" if broken == "from the middle" else "live")
    metrics, _ = offer(address, *keys, f"publish.to={live}")
    thread.join(10)
    assert metrics["train"]["rows"] == 12_000 and audit(RunFolder(tmp_path / "run"))["ok"]
    assert bool(metrics["publish"]["final_held_back"]) == (broken != "no")
    assert bool(metrics["publish"]["published"]) == (broken != "from the start")
    assert auc(live, drifting_rows(1, 3000, 99)) > 0.75
