"""`prepare` against a plain loop, and the logs that it refuses."""

import json
from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from jagline.batches.events.log import EventLog
from jagline.batches.events.ranking.latest import latest_rows, ranking_log
from jagline.batches.events.ranking.search import search_ranges
from jagline.batches.sources.opening import open_source
from jagline.configs.common.errors import UserError
from jagline.configs.events import EventsConfig
from jagline.configs.loading import load_config
from jagline.trainer import prepare
from jagline.trainer.runtime.alone import Alone

from support.ranking import COLUMNS, check_row, event_log, prepared

KEYS = ["prepare.history=5", "prepare.parts=3"]


def rows_of(folder, log, *keys, **options):
    prepare(None, [*KEYS, *keys], out=folder, events=log, **COLUMNS | options)
    return prepared(folder)


def requests_of(rows):
    requests = defaultdict(list)
    for row in rows:
        requests[row["request"]].append(row)
    return list(requests.values())


@pytest.mark.parametrize("seed", range(6))
def test_impressions_match_a_plain_loop(tmp_path, seed):
    log = event_log(seed)
    label = "clicked" if seed < 4 else "shelf"
    rows = rows_of(tmp_path, log, "data.split=last", *["tasks.shelf.type=regression"] * (seed >= 4), label=label)
    events = log.to_pylist()
    assert Counter(tuple(row[name] for name in log.schema.names) for row in rows) == Counter(
        tuple(event.values()) for event in events
    )
    assert len({(row["request"], row["who"], row["when"]) for row in rows}) == len(requests_of(rows))
    for row in rows:
        check_row(row, events, 5, label)
        times = sorted({event["when"] for event in events if event["who"] == row["who"]})
        held_out = dict(zip(times[:0:-1], ("test", "valid"), strict=False))
        assert row["split"] == held_out.get(row["when"], "train")


@pytest.mark.parametrize("seed", range(4))
def test_negatives_match_a_plain_loop_and_could_have_been_positives(tmp_path, seed):
    log = event_log(seed)
    rows = rows_of(tmp_path, log, "data.split=last", "prepare.negatives=3", "prepare.context=device")
    events = log.to_pylist()
    assert "shelf" not in rows[0] and "clicked" not in rows[0]
    for row in rows:
        check_row(row, events, 5)
        had = {event["what"] for event in events if (event["who"], event["when"]) == (row["who"], row["when"])}
        assert row["label"] == (row["what"] in had) and row["item_count"] > 0
    shared = ["who", "when", "device", "split", "user_count", "user_recency", "history_item", "history_age"]
    for request in requests_of(rows):
        assert sum(row["label"] for row in request) == 1 and 2 <= len({row["what"] for row in request}) == len(request)
        assert all([row[name] for name in shared] == [request[0][name] for name in shared] for row in request)
    assert 3.9 < len(rows) / len(requests_of(rows)) <= 4
    first = {event["what"]: event["when"] for event in sorted(events, key=lambda event: event["when"], reverse=True)}
    assert Counter((row["who"], row["what"], row["when"]) for row in rows if row["label"]) == Counter(
        (event["who"], event["what"], event["when"]) for event in events if event["when"] > first[event["what"]]
    )
    for row in rows:
        times = sorted({event["when"] for event in events if event["who"] == row["who"]})
        assert row["split"] == dict(zip(times[:0:-1], ("test", "valid"), strict=False)).get(row["when"], "train")


@pytest.mark.parametrize("seed", range(4))
def test_a_later_event_never_changes_an_earlier_row(tmp_path, seed):
    log = event_log(seed)
    label = "clicked" if seed % 2 else None
    cut = sorted(log["when"].to_pylist())[len(log) // 2]
    other = event_log(seed + 12, events=400, users=20, items=30, moments=60)
    changed = pa.concat_tables([other.filter(pc.field("when") > cut), log.filter(pc.field("when") <= cut)])
    before, after = (
        sorted(
            repr(row | {"split": None})
            for row in rows_of(tmp_path / name, own, keys, label=label)
            if row["when"] <= cut
        )
        for name, own, keys in (("a", log, "prepare.parts=3"), ("b", changed, "prepare.parts=1"))
    )
    assert before == after and len(before) > 100


def test_rows_follow_from_the_events_and_the_seed_alone(tmp_path):
    log = event_log(5)
    log = log.set_column(1, "what", pc.cast(log["shelf"], pa.string()).cast(pa.int64()))
    pyarrow.csv.write_csv(log.take(np.random.default_rng(0).permutation(len(log))), tmp_path / "log.csv")
    for label in (None, "clicked"):
        rows, again = (rows_of(tmp_path / "out", given, label=label) for given in (log, tmp_path / "log.csv"))
        for name in rows[0].keys() - {"when", "clicked"}:
            assert [row[name] for row in rows] == [row[name] for row in again], name
    first, second = (rows_of(tmp_path / "out", event_log(0), f"train.seed={seed}") for seed in (0, 1))
    assert first != second and [row for row in first if row["label"]] == [row for row in second if row["label"]]


def test_negatives_are_even_over_the_items_that_exist(tmp_path):
    users = np.arange(3000)
    log = pa.table(
        {"who": np.r_[users[:10], users], "what": np.r_[0:10, users * 0], "when": np.r_[[0] * 10, users + 1]}
    )
    counts = Counter(row["what"] for row in rows_of(tmp_path, log, "prepare.negatives=3") if not row["label"])
    assert counts.keys() == set(range(1, 10)) and all(900 < count < 1100 for count in counts.values())


def test_a_split_by_time_keeps_equal_times_together(tmp_path):
    rows = rows_of(tmp_path, event_log(2), "data.split=time", "data.valid_ratio=0.2", label="clicked")
    train, valid, test = ([row["when"] for row in rows if row["split"] == name] for name in ("train", "valid", "test"))
    assert max(train) < min(valid) <= max(valid) < min(test) and 35 < len(valid) < 60 and 35 < len(test) <= 48
    assert load_config(tmp_path / "config.yaml").data.split is None


@pytest.mark.parametrize("seed", range(3))
def test_reranking_sees_the_rows_of_a_moment_after_the_log(tmp_path, seed):
    log = event_log(seed)
    rows_of(tmp_path / "rows", log, "prepare.context=device", label="clicked")
    settings = load_config(tmp_path / "rows" / "config.yaml").prepare
    events = log.to_pylist()
    strangers = event_log(seed + 12, users=30, items=40)  # some are not in the log
    users = strangers["who"].combine_chunks().unique()
    items = strangers["what"].combine_chunks()
    checked = ranking_log(EventLog(open_source(log), EventsConfig(**COLUMNS)), settings, ["device"])
    with latest_rows(checked, settings, tmp_path, Alone(), None) as latest:
        rows = pa.concat_tables(latest.rows(users, np.arange(len(items)) % len(users), items, 100)).to_pylist()
    assert min(row["when"] for row in rows) > max(event["when"] for event in events)
    assert {0} < {row["user_count"] for row in rows} and {0} < {row["item_count"] for row in rows}
    for row in rows:
        check_row(row, events, 5, "clicked")
        assert row["device"] == next((event["device"] for event in events if event["who"] == row["who"]), None)


@pytest.mark.parametrize("kernels", ["numpy", "numba"])
def test_searches_within_ranges_match_searchsorted(monkeypatch, kernels):
    monkeypatch.setenv("JAGLINE_KERNELS", kernels)
    rng = np.random.default_rng(0)
    values = np.sort(rng.integers(0, 200, 1000))
    starts = rng.integers(0, 1001, 3000)
    stops = np.minimum(starts + rng.choice([0, 1, 2, 7, 64, 1000], 3000), 1000)
    wanted = starts // 5 + rng.integers(-10, 40, 3000)
    expected = np.clip(np.searchsorted(values, wanted), starts, stops)
    assert search_ranges(values, starts, stops, wanted).tolist() == expected.tolist()


def test_our_columns_give_way_to_the_logs(tmp_path):
    log = event_log(0).rename_columns(["Request", "item_count", 'a "time"', "label", "user_count", "history_item"])
    items = pa.table({"item_count": ["001"], "label": [2], "item_recency": [3]})
    names = dict(zip(COLUMNS, log.schema.names, strict=False))
    row = rows_of(tmp_path, log, "prepare.context=label", items=items, **names)[0]
    assert {"request_", "Request", "item_count_", "label", "label_"} < row.keys()
    assert pq.read_schema(tmp_path / "items.parquet").names == ["item_count", "label__", "item_recency_"]


def changed(column, values):
    log = event_log(0)
    return log.set_column(log.schema.names.index(column), column, pa.array(values))


@pytest.mark.parametrize(
    ("log", "keys", "options", "message"),
    [
        (event_log(0), [], {"user": "whom"}, "no column 'whom'. Did you mean 'who'"),
        (event_log(0), [], {"time": None}, "--time"),
        (changed("what", ["001"] * 7 + [None] * 233), [], {}, "column 'what', row 8: the event has no item"),
        (changed("when", [1.0, np.inf] * 120), [], {}, "row 2: the time is infinite"),
        (changed("who", range(240)), [], {}, "only one event"),
        (changed("who", range(240)), [], {"label": "clicked"}, "only one event"),
        (changed("what", range(240)), [], {}, "No event .* is left to train on"),
        (changed("when", [3] * 240), [], {"label": "clicked"}, "two different times"),
        (changed("when", [3] * 240), ["data.split=time"], {}, "too few different times"),
        (event_log(0).slice(0, 0), [], {}, "no events|no rows"),
        (event_log(0), [], {"label": "shelf"}, "not binary"),
        (event_log(0), ["tasks.shelf.type=multiclass"], {"label": "shelf"}, "ranked by one number"),
        (event_log(0), [], {"label": "what"}, "cannot also be"),
        (event_log(0), ["prepare.negatives=2"], {"label": "clicked"}, "Remove prepare.negatives"),
        (event_log(0), ["data.split=user"], {}, "does not apply to a log"),
        (event_log(0), [], {"items": pa.table({"what": ["001", "001"], "size": [1, 2]})}, "'001'"),
    ],
)
def test_a_bad_log_is_refused_and_leaves_nothing(tmp_path, log, keys, options, message):
    with pytest.raises(UserError, match=message):
        rows_of(tmp_path / "out", log, *keys, **options)
    assert not list(tmp_path.iterdir())


def test_only_its_own_files_are_replaced(tmp_path):
    out = tmp_path / "out"
    log = event_log(0)
    rows_of(out, log, items=pa.table({"what": ["001"], "size": [1]}))
    with pytest.raises(UserError, match="input files"):
        rows_of(out, log, items=out / "items.parquet")
    (out / "notes.txt").write_text("mine")
    assert len(rows_of(out, log, "prepare.parts=1", label="clicked")) == len(log)
    names = {"train", "valid", "test", "config.yaml", "prepared.json", "notes.txt"}
    assert {path.name for path in out.iterdir()} == names and [path.name for path in tmp_path.iterdir()] == ["out"]
    (out / "train" / "mine.txt").write_text("mine")
    for folder, message in ((out, "mine.txt exists"), (tmp_path, "holds something else")):
        with pytest.raises(UserError, match=message):
            rows_of(folder, log)
    (out / "prepared.json").write_text(json.dumps({"format": 99, "files": {}}))
    with pytest.raises(UserError, match="newer jagline"):
        rows_of(out, log)
