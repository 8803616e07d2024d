"""Logs, item tables and allowed lists as people really have them."""

import json
import os
import uuid
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.configs import UserError
from jagline.trainer import Recommender, export, prepare, recommend, train
from jagline.trainer.retrieval import pipeline

from support import jagline, jagline_command, start
from support.serving import serving, wait_until

ROLES = {"user": "user", "item": "item", "time": "time"}
COUNTED = ["model.name=item_knn"]
NEURAL = ["model.name=sasrec", "train.epochs=1", "train.tensorboard=false", "embedding.dim=8", "events.negatives=16"]
# 60 users each go through six neighbouring items of 30, one a day.
WALKS = [(u + 1, (7 * u + k) % 30 + 1, 1_700_000_000 + 50 * u + 86_400 * k) for u in range(60) for k in range(6)]


def table(events):
    return pa.table(dict(zip(ROLES, map(list, zip(*events, strict=True)), strict=True)))


def write(path, rows, header="user,item,time"):
    path.write_text("".join(f"{line}\n" for line in [*filter(None, [header]), *(",".join(map(str, r)) for r in rows)]))
    return path


def tops(model, events, top_k=3, **options):
    found = recommend(model, events, top_k, **options)
    return dict(zip(found.column(0).to_pylist(), found["items"].to_pylist(), strict=True))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train(None, COUNTED, events=table(WALKS), out=(out := tmp_path_factory.mktemp("logs") / "run"), **ROLES)
    return out


@pytest.mark.parametrize("spelling", ["{}.0", "{:03d}", " {}"])
def test_an_integer_item_is_itself_however_a_later_log_spells_it(run, tmp_path, spelling):
    rows = [*((user, spelling.format(item), time) for user, item, time in WALKS), (999, "GIFTCARD", 1_700_000_000)]
    expected = tops(run, table(WALKS))
    for later in (write(tmp_path / "later.csv", rows), table([(u, str(i), t) for u, i, t in rows])):
        assert {user: items for user, items in tops(run, later).items() if user != 999} == expected


@pytest.mark.parametrize(
    ("user", "item"),
    [("login|{:04x}c".format, int), (int, "v1|{}|0".format), (lambda u: f"{u // 2}.{'1' if u % 2 else '10'}", int)],
)
def test_ids_in_a_text_file_are_no_lists_or_fractions(tmp_path, user, item):
    log = write(tmp_path / "log.csv", rows := [(user(u), item(i), time) for u, i, time in WALKS])
    train(None, COUNTED, events=log, out=tmp_path / "run", **ROLES)
    found = tops(tmp_path / "run", log)
    assert found.keys() == {row[0] for row in rows}
    assert {item for items in found.values() for item in items} <= {row[1] for row in rows}
    assert prepare(events=log, out=tmp_path / "rows", **ROLES)["users"] == 60


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M:%S UTC", "%m/%d/%Y %H:%M", "%d-%m-%Y %H:%M", "%s"])
def test_times_as_text_give_the_same_order_in_a_frame_as_in_a_file(tmp_path, form):
    rows = [(user, item, f"{datetime.fromtimestamp(time, UTC):{form}}") for user, item, time in WALKS[::-1]]
    train(None, ["model.name=support.own_source:Followers"], events=table(rows), out=tmp_path / "run", **ROLES)
    expected = {user: [item % 30 + 1] for user, item, _ in WALKS}
    for log in (table(rows), write(tmp_path / "log.csv", rows)):
        assert tops(tmp_path / "run", log, 1) == expected


def test_guests_rows_are_counted_and_left_out(run, tmp_path, caplog):
    log = write(tmp_path / "log.csv", [*WALKS, *(("", item, time) for _, item, time in WALKS[::4])])
    with caplog.at_level("INFO", "jagline"):
        metrics = train(None, COUNTED, events=log, out=tmp_path / "run", **ROLES)
    assert "Left out 90 guests' rows" in caplog.text
    assert metrics["valid"] == json.loads((run / "metrics.json").read_text())["valid"]
    assert tops(tmp_path / "run", log) == tops(run, table(WALKS))


@pytest.mark.parametrize("times", ["clock", "order", "one"])
def test_an_event_that_was_logged_twice_stays_on_one_side(tmp_path, times):
    random = np.random.default_rng(1)
    time_of = {"clock": lambda u, k: 1_700_000_000 + u + 86_400 * k, "order": lambda u, k: k, "one": lambda u, k: 5}
    events = [(u, i, time_of[times](u, k)) for u in range(300) for k, i in enumerate(random.choice(300, 6, False))]
    keys = [*NEURAL, "events.exclude_seen=false", "train.epochs=3"]
    metrics = train(None, keys, events=table(events * 2), out=tmp_path, **ROLES)
    assert metrics["valid"]["rows"] == 300 and metrics["valid"]["recall@10"] < 0.1


def test_the_stored_rule_for_seen_items_holds_until_a_caller_overrules_it(tmp_path):
    train(None, [*COUNTED, "events.exclude_seen=false"], events=table(WALKS), out=tmp_path / "run", **ROLES)
    export(tmp_path / "run", tmp_path / "bundle")
    history = [item for user, item, _ in WALKS if user == 1]
    assert len(tops(tmp_path / "bundle", table(WALKS), 99)[1]) == 30
    assert len(tops(tmp_path / "bundle", table(WALKS), 99, keep_seen=False)[1]) == 24
    with serving(tmp_path / "bundle") as (client, _):
        for rule, length in (({}, 30), ({"keep_seen": False}, 24)):
            assert (
                len(client.post("/recommend", json={"history": history, "top_k": 99} | rule).json()["items"]) == length
            )


def test_allowed_items_come_in_any_form(tmp_path):
    train(None, COUNTED, events=table([(u, f"sku-{i}", t) for u, i, t in WALKS]), out=tmp_path / "run", **ROLES)
    stock = pd.DataFrame({"item": [f"sku-{item}" for item in range(1, 16)]})
    stock.to_csv(tmp_path / "stock.csv")
    bare = write(tmp_path / "stock.txt", zip(stock["item"]), header=None)
    columns = stock["item"], stock["item"].unique(), pa.array(stock["item"]), pa.chunked_array([stock["item"].tolist()])
    for allowed in (*columns, stock, tmp_path / "stock.csv", bare):
        assert set(tops(tmp_path / "run", table([(1, "sku-20", 5)]), 30, allowed=allowed)[1]) == set(stock["item"])


def test_an_item_table_is_read_as_the_log_is_or_else_refused(tmp_path):
    log = write(tmp_path / "log.csv", WALKS, header=None)
    keys = [*COUNTED, "data.text.columns=[user,item,time]"]
    padded = write(tmp_path / "padded.csv", [(f"{item:05d}", "abc"[item % 3]) for item in range(1, 32)], "item,genre")
    train(None, keys, events=log, items=padded, out=tmp_path / "run", **ROLES)
    catalogue = Recommender.load(tmp_path / "run").catalogue.table
    assert catalogue.sort_by("item").to_pydict() == {"item": [*range(1, 32)], "genre": [*"bca" * 11][:31]}
    titles = write(tmp_path / "titles.csv", [(f"Reel {item}", item % 3) for item in range(1, 31)], "item,genre")
    for command in (train, prepare):
        with pytest.raises(UserError, match=r"titles\.csv has only 0 of the log's 30 items"):
            command(None, keys, events=log, items=titles, out=tmp_path / "other", **ROLES)
    with pytest.raises(UserError, match=r"events\.items cannot change"):
        export(tmp_path / "run", tmp_path / "bundle", overrides={"events.items": str(titles)})


def test_binary_items_come_back_as_the_server_sent_them(tmp_path):
    log = table([(user, uuid.UUID(int=2**127 + 7919 * item).bytes, time) for user, item, time in WALKS])
    train(
        None, COUNTED, events=log.set_column(1, "item", log["item"].cast(pa.binary(16))), out=tmp_path / "run", **ROLES
    )
    export(tmp_path / "run", tmp_path / "bundle")
    with serving(tmp_path / "bundle") as (client, _):
        item = client.post("/recommend", json={"history": []}).json()["items"][0]
        assert item not in client.post("/recommend", json={"history": [item], "top_k": 30}).json()["items"]
        assert client.post("/recommend", json={"history": [], "allowed": [str(uuid.UUID(item))]}).json()["items"] == [
            item
        ]


def test_a_warm_start_keeps_the_items_that_had_no_event_today(tmp_path):
    train(None, NEURAL, events=table(WALKS), out=tmp_path / "monday", **ROLES)
    today = table([event for event in WALKS if event[1] <= 15])
    train(None, ["train.epochs=1", f"train.warm_start={tmp_path / 'monday'}"], events=today, out=tmp_path / "tuesday")
    model = Recommender.load(tmp_path / "tuesday")
    assert len(model.catalogue) == 30 and model.recommend([20, 21], 3) != model.recommend([], 3)


@pytest.mark.parametrize(
    "key",
    [
        "events.max_length=1000000000",
        "events.negatives=1000000000",
        "events.in_batch_negatives=1000000000",
        "train.metrics=ndcg@1000000000",
    ],
)
def test_an_impossible_size_is_refused_by_its_key(tmp_path, key):
    with pytest.raises(UserError, match=key.partition("=")[0]):
        train(None, [key], events=table(WALKS), out=tmp_path / "run", **ROLES)


def test_users_pass_through_a_few_at_a_time_however_long_their_lists_are(run, monkeypatch):
    expected = tops(run, table(WALKS), 10**12)
    asked = []
    answer = pipeline.RecommendationPipeline.recommend
    monkeypatch.setattr(pipeline, "_MOST_ENTRIES", 200)
    monkeypatch.setattr(
        pipeline.RecommendationPipeline, "recommend", lambda *given: asked.append(len(given[1])) or answer(*given)
    )
    assert tops(run, table(WALKS), 10**12) == expected and max(asked) == 200 // 30


def test_a_hostile_body_is_a_bad_request(run, tmp_path):
    export(run, tmp_path / "bundle")
    nested = b"[" * 1010 + b"]" * 1010
    with serving(tmp_path / "bundle") as (client, _):
        for key in (b"top_k", b"allowed", b"keep_seen", b"user"):
            assert client.post("/recommend", content=b'{"history":[],"%s":%s}' % (key, nested)).status_code == 422


def test_a_folder_of_the_user_s_is_never_taken_for_the_run_s_windows(tmp_path):
    (tmp_path / ".events").mkdir()
    pq.write_table(table(WALKS), log := tmp_path / ".events" / "log.parquet")
    with pytest.raises(UserError, match="was not written by jagline"):
        train(None, COUNTED, events=log, out=tmp_path, **ROLES)
    assert pq.read_table(log).equals(table(WALKS))


@pytest.mark.slow
def test_a_resumed_job_makes_lost_windows_again(tmp_path):
    keys = [*NEURAL, "train.batch_size=8", "train.decay=none"]
    whole = train(None, [*keys, "train.max_steps=6"], events=table(WALKS), out=tmp_path / "whole", **ROLES)
    train(None, [*keys, "train.max_steps=3"], events=table(WALKS), out=tmp_path / "run", **ROLES)
    os.remove(tmp_path / "run" / ".events" / "train" / "001.parquet")
    resumed = train(None, [*keys, "train.max_steps=6"], events=table(WALKS), out=tmp_path / "run", **ROLES)
    assert resumed["train"]["rows"] == whole["train"]["rows"] and resumed["train"]["resumed_from_step"] == 3


def test_a_refused_prepare_leaves_the_earlier_rows(tmp_path):
    prepare(events=table(WALKS), out=tmp_path, **ROLES)
    pq.write_table(items := pa.table({"item": range(31), "kind": np.arange(31) % 3}), tmp_path / "items.parquet")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.parquet")}
    with pytest.raises(UserError, match=r"items\.parquet"):
        prepare(events=table(WALKS), items=items, out=tmp_path, **ROLES)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.parquet")} == before


def test_what_a_killed_recommend_leaves_goes_with_the_next_one(run, tmp_path):
    users = np.arange(400_000)
    pq.write_table(pa.table({"user": users, "item": users % 30, "time": users}), tmp_path / "long.parquet")
    (temporary := tmp_path / "tmp").mkdir()
    arguments = ["recommend", run, "--out", tmp_path / "top.parquet", "--events"]
    env = {"TMPDIR": str(temporary)}
    job = start(jagline_command(*arguments, tmp_path / "long.parquet"), env)
    try:
        wait_until(lambda: any(temporary.glob(".work*/*.parquet")))
    finally:
        job.kill()
        job.wait()
    jagline(*arguments, write(tmp_path / "log.csv", WALKS), env=env)
    assert not list(temporary.rglob("*.parquet"))


def test_health_does_not_call_a_replaced_bundle_current(run, tmp_path):
    export(run, tmp_path / "bundle")
    with serving(tmp_path / "bundle") as (client, _):
        assert client.get("/health").json()["stale"] is False
        export(run, tmp_path / "bundle")
        wait_until(lambda: client.get("/health").json()["stale"])
        assert client.post("/recommend", json={"history": [1]}).status_code == 200
