"""Runs on tables that grow meanwhile, and under `data.where`."""

import datetime
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from jagline.configs import UserError
from jagline.trainer import evaluate, export, predict, recommend, train
from jagline.trainer.insight.record import RunRecord
from jagline.trainer.runs.audit import audit
from jagline.trainer.runs.folder import RunFolder

from support import click_rows, jobs, lakes, retrieval

KEYS = ["train.batch_size=64", "train.tensorboard=false", "embedding.dim=8", "train.epochs=2", "train.patience=null"]


def dated_rows(count, seed):
    """A row a day for 60 days, again and again. The newest is an hour old."""
    now = datetime.datetime.now(datetime.UTC) - datetime.timedelta(hours=1)
    times = [now - datetime.timedelta(days=number % 60) for number in range(count)]
    return click_rows(count, seed).select(["user_id", "city", "price", "clicked"]).append_column("seen", [times])


def test_a_run_resumes_exactly_while_its_tables_grow_and_the_clock_moves_on(tmp_path, monkeypatch):
    rows = dated_rows(1200, seed=0)
    table = tmp_path / "clicks"
    write_deltalake(table, rows)
    users = lakes.iceberg_catalog(tmp_path).create_table("shop.users", pa.schema({"user_id": "int64", "tier": "int64"}))
    users.append(pa.table({"user_id": np.arange(30), "tier": np.arange(30) % 2}))
    recent = rows.filter(pa.array(np.arange(1200) % 60 < 30))
    pq.write_table(recent, tmp_path / "recent.parquet")
    pq.write_table(users.scan().to_arrow(), tmp_path / "users.parquet")

    def keys(side_table):
        return [*KEYS, f"data.joins=[{{path: {side_table}, key: user_id}}]"]

    train(
        None,
        keys(tmp_path / "users.parquet"),
        data=tmp_path / "recent.parquet",
        label="clicked",
        out=tmp_path / "files",
    )
    job = [*keys(lakes.iceberg_folder(users)), "data.where=seen > now() - INTERVAL 30 DAY"]
    run = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        train(
            None,
            [*job, "checkpoint.every_steps=4"],
            data=table,
            label="clicked",
            out=run,
            callbacks=[jobs.Terminate(after_step=6)],
        )

    write_deltalake(table, dated_rows(300, seed=1), mode="append")
    DeltaTable(table).delete("user_id = 3")
    users.append(pa.table({"user_id": np.arange(30, 40), "tier": np.arange(10) % 2}))
    later = datetime.datetime.now(datetime.UTC).timestamp() + 5 * 86400
    monkeypatch.setattr("jagline.batches.sources.opening.time", SimpleNamespace(time=lambda: later))
    train(run / "config.yaml", out=run)
    known_users = recent.filter(pc.less(recent["user_id"], 30))
    assert predict(run, known_users).equals(predict(tmp_path / "files", known_users)) and audit(RunFolder(run))["ok"]
    assert RunRecord(run).held_out("valid").source.rows == 600

    # Scoring, and a warm start, read the table as it is now.
    now = pa.table(DeltaTable(table).scan()).cast(rows.schema)
    assert len(predict(run, table)) == len(now)
    export(run, out=tmp_path / "bundle")
    for model in (run, tmp_path / "bundle"):
        kept = predict(model, table, keep=["user_id"], overrides=["data.where=user_id = 35"])
        assert kept["user_id"].to_pylist() == [35] * pc.sum(pc.equal(now["user_id"], 35)).as_py()
    cheap = now.filter(pc.less(now["price"], 0))
    assert evaluate(run, table, ["data.where=price < 0"])["auc"] == pytest.approx(evaluate(run, cheap)["auc"])
    warm = [f"train.warm_start={run}", "train.epochs=1", "data.test_where=price < 0"]
    train(None, warm, data=table, test=table, out=tmp_path / "warm")
    files = RunFolder(tmp_path / "warm").latest().job["inputs"]
    cut = datetime.datetime.fromtimestamp(later - 30 * 86400, datetime.UTC)
    assert sum(rows for _, rows, _ in files["train"]) == len(now.filter(pc.greater(now["seen"], cut)))
    assert sum(rows for _, rows, _ in files["test"]) == len(cheap)
    with pytest.raises(UserError, match=r"data\.where was"):
        train(run / "config.yaml", ["data.where=price > 0"], out=run)


def test_a_log_and_its_items_from_tables(tmp_path):
    log = retrieval.event_log(users=80)
    user, item, time = (retrieval.config()["events"][role] for role in ("user", "item", "time"))
    write_deltalake(tmp_path / "log", log)
    DeltaTable(tmp_path / "log").delete(f"{item} = 'i1'")
    names = log[item].unique()
    attributes = pa.table({item: names, "shelf": np.arange(len(names)) % 3})
    items = lakes.iceberg_catalog(tmp_path).create_table("shop.items", attributes.schema)
    items.append(attributes)
    kept = log.filter((pc.field(item) != "i1") & (pc.field(user) != "u2"))
    roles = {"user": user, "item": item, "time": time}
    keys = ["model.name=item_knn"]
    job = {"overrides": [*keys, f"data.where={user} <> 'u2'"], "events": tmp_path / "log", "out": tmp_path / "run"}
    job |= {"items": lakes.iceberg_folder(items), **roles}
    metrics = train(**job)
    assert (
        metrics["valid"] == train(None, keys, events=kept, items=attributes, out=tmp_path / "frame", **roles)["valid"]
    )

    write_deltalake(tmp_path / "log", log.slice(0, 50), mode="append")
    items.append(pa.Table.from_pylist([{item: "new", "shelf": 1}], attributes.schema))
    assert train(**job) == metrics
    lists = recommend(tmp_path / "run", tmp_path / "log", overrides=[f"data.where={user} IN ('u2', 'u3')"])
    assert sorted(lists[user].to_pylist()) == ["u2", "u3"]
