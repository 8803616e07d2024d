"""A log's figures tell the truth by default, and retraining on it serves the better model."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from jagline.configs import UserError, load_config
from jagline.trainer import prepare, recommend, train

pytestmark = pytest.mark.slow

ROLES = {"user": "user", "item": "item", "time": "time"}
START = 1_700_000_000
DAY = 86_400
COUNTED = ["model.name=item_knn"]
NEURAL = [
    "model.name=sasrec",
    "train.tensorboard=false",
    "embedding.dim=16",
    "events.negatives=64",
    "events.max_length=5",
]
NEURAL += ["train.epochs=6", "train.batch_size=64", "train.optimizer.lr=0.01", "model.dropout=0"]


def shop_day(day, users=200, seed=0):
    """Each user keeps to one of 20 aisles. An aisle has eight items, and a new one replaces its oldest every day."""
    random = np.random.default_rng([day, seed])
    user = np.repeat(np.arange(users), 2)
    item = user % 20 * 100 + day + random.integers(0, 8, len(user))
    return pa.table({"user": user, "item": item, "time": START + day * DAY + random.choice(DAY, len(user), False)})


def shop(days):
    return pa.concat_tables(map(shop_day, days))


def hit_rate(model, history, later):
    found = recommend(model, history, 5, keep_seen=True)
    lists = dict(zip(found["user"].to_pylist(), found["items"].to_pylist(), strict=True))
    return np.mean([row["item"] in lists[row["user"]] for row in later.to_pylist()])


@pytest.mark.parametrize("clock", ["seconds", "milliseconds", "timestamps", "dates"])
def test_a_log_with_clock_times_is_cut_by_time(clock, tmp_path):
    log = shop(range(10))
    seconds = log["time"].to_numpy()
    stamps = seconds.astype("datetime64[s]")
    dates = np.char.replace(stamps.astype("datetime64[D]").astype(str), "-", "").astype(int)
    times = {"seconds": seconds, "milliseconds": seconds * 1000, "timestamps": stamps, "dates": dates}[clock]
    train(None, COUNTED, events=log.set_column(2, "time", [times]), out=tmp_path, **ROLES)
    assert load_config(tmp_path / "config.yaml").data.split == "time"


def test_the_default_does_not_show_a_model_what_other_users_do_later(tmp_path):
    random = np.random.default_rng(0)
    rows = [
        (user, int(5 * day + item), int(START + day * DAY + visit * DAY // 3 + user))
        for user, day in enumerate(random.integers(0, 40, 1500))  # five items come each day, and last four days
        for visit, item in enumerate(random.choice(20, 5, replace=False))
    ]
    log = pa.table(list(map(list, zip(*rows, strict=True))), list(ROLES))
    usual = train(None, COUNTED, events=log, out=tmp_path / "usual", **ROLES)
    last = train(None, [*COUNTED, "data.split=last"], events=log, out=tmp_path / "last", **ROLES)
    assert usual["valid"]["hit_rate@10"] < last["valid"]["hit_rate@10"] / 2
    assert "other users' later events" in last["caveats"]["valid"][0] and not usual.get("caveats")
    prepare(events=log, out=tmp_path / "rows", **ROLES)
    parts = [pq.read_table(tmp_path / "rows" / part)["time"].to_numpy() for part in ("train", "valid", "test")]
    assert parts[0].max() < parts[1].min() and parts[1].max() < parts[2].min()


def test_times_that_only_give_an_order_hold_out_each_user_s_last_event(tmp_path):
    user, step = np.divmod(np.arange(600), 6)
    log = pa.table({"user": user, "item": (7 * user + step) % 30, "time": step})
    metrics = train(None, COUNTED, events=log, out=tmp_path / "run", **ROLES)
    assert metrics["valid"]["rows"] == 100 and not metrics.get("caveats")
    with pytest.raises(UserError, match="applies only to a log"):
        train(None, ["data.split=last"], data=log.append_column("y", [step % 2]), label="y", out=tmp_path / "rows")


@pytest.mark.parametrize("keys", [COUNTED, [*NEURAL, "train.batch_size=16"]], ids=["counted", "neural"])
def test_the_final_model_knows_the_newest_best_seller_and_its_figures_do_not(keys, tmp_path):
    log = shop(range(10))
    newest = log["time"].to_numpy() > START + 9.2 * DAY
    log = log.set_column(1, "item", [np.where(newest & (np.arange(len(log)) % 2 == 0), 9999, log["item"])])
    keys = [*keys, "events.exclude_seen=true"]  # or else a user's own aisle would fill the list
    final = train(None, keys, events=log, out=tmp_path / "final", **ROLES)
    chosen = train(None, [*keys, "train.final_pass=false"], events=log, out=tmp_path / "chosen", **ROLES)
    assert final["valid"] == pytest.approx(chosen["valid"])
    for name, shares in (("final", (0.8, 1)), ("chosen", (0, 0.1))):
        lists = recommend(tmp_path / name, shop(range(10)), 10)["items"].to_pylist()
        assert shares[0] <= np.mean([9999 in items for items in lists]) <= shares[1], name


@pytest.mark.parametrize(
    ("days", "named"), [([2, 3], "repeat earlier ones"), ([0], "precede their user's history"), ([6], None)]
)
def test_a_held_out_log_that_repeats_or_precedes_training_is_named(days, named, tmp_path):
    metrics = train(None, COUNTED, events=shop(range(1, 6)), test=shop(days), out=tmp_path, **ROLES)
    caveats = metrics.get("caveats", {}).get("test", [])
    assert named in caveats[0] if named else not caveats


def shuffled(log, since):
    items = log["item"].to_numpy().copy()
    late = log["time"].to_numpy() >= since
    items[late] = np.random.default_rng(0).permutation(items[late])
    return log.set_column(1, "item", [items])


@pytest.mark.parametrize("start", ["counted", "cold", "warm"])
@pytest.mark.parametrize("window", [99, 4], ids=["growing", "rolling"])
def test_fourteen_days_of_drift_with_two_broken_days(window, start, tmp_path):
    """On a broken day, a bad join has shuffled the items of the whole export. Each model is tried on the next day."""
    live = tmp_path / "live"
    parent = None
    yesterday = None
    for day in range(2, 16):
        log = shop(range(max(day - window + 1, 0), day + 1))
        keys = [*(COUNTED if start == "counted" else NEURAL), "events.exclude_seen=false", f"publish.to={live}"]
        if start == "warm" and parent:
            keys.append(f"train.warm_start={parent}")
        broken = day in (7, 12)
        metrics = train(None, keys, events=shuffled(log, 0) if broken else log, out=tmp_path / str(day), **ROLES)
        assert bool(metrics["publish"]["final_held_back"]) == broken, (day, metrics["publish"])
        parent = parent if broken else tmp_path / str(day)
        served = shutil.copytree(live, tmp_path / f"served-{day}")
        fresh = shop_day(day + 1, seed=1)
        if yesterday:
            assert hit_rate(served, log, fresh) > hit_rate(yesterday, log, fresh) - 0.05, day
        yesterday = served
    best = max(hit_rate(tmp_path / str(day), log, fresh) for day in range(2, 16))
    assert hit_rate(live, log, fresh) > best - 0.05


def test_a_retriever_that_has_collapsed_to_popularity_is_held_back(tmp_path):
    """Many events go to three best sellers, so the broken model still looks skilful."""
    log = pa.concat_tables(shop_day(day, 400) for day in range(8))
    random = np.random.default_rng(0)
    best_sellers = np.where(random.random(len(log)) < 0.4, 9000 + random.integers(0, 3, len(log)), log["item"])
    log = log.set_column(1, "item", [best_sellers])
    keys = [*NEURAL, "events.exclude_seen=false", f"publish.to={tmp_path / 'live'}"]
    train(None, keys, events=log.filter(pc.field("time") < START + 7 * DAY), out=tmp_path / "good", **ROLES)
    metrics = train(None, keys, events=shuffled(log, 0), out=tmp_path / "broken", **ROLES)
    assert "no better than recommending the popular items" in metrics["publish"]["final_held_back"]


def test_a_ranker_refuses_a_log_whose_clock_has_another_unit(tmp_path):
    log = shop(range(4))
    train(None, COUNTED, events=log, out=tmp_path / "retriever", **ROLES)
    prepare(None, ["prepare.negatives=2"], events=log, out=tmp_path / "rows", **ROLES)
    train(tmp_path / "rows" / "config.yaml", ["train.max_steps=1", "train.tensorboard=false"], out=tmp_path / "ranker")
    assert len(recommend(tmp_path / "retriever", log, rerank=tmp_path / "ranker")) == 200
    with pytest.raises(UserError, match="Give the times in the same unit"):
        in_milliseconds = log.set_column(2, "time", pc.multiply(log["time"], 1000))
        recommend(tmp_path / "retriever", in_milliseconds, rerank=tmp_path / "ranker")
