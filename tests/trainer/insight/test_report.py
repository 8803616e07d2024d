import json
import shutil
import threading
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score, roc_curve

from jagline.batches import StreamProducer
from jagline.batches.encode.ids import hashed_rows
from jagline.batches.sources.opening import open_source
from jagline.configs.common.errors import UserError
from jagline.trainer import Predictor, evaluate, explain, export, feature_importance, predict, report, train
from jagline.trainer.diagnosis.survey import Values
from jagline.trainer.evaluation.delong import auc_difference
from jagline.trainer.insight import charts, comparison, page
from jagline.trainer.insight.content import report_content
from jagline.trainer.insight.health import collision_share, table_health, time_spent
from jagline.trainer.insight.importance import feature_groups, shuffled_columns
from jagline.trainer.insight.planning import plan
from jagline.trainer.insight.record import RunRecord
from jagline.trainer.insight.sample import sample_of_given_rows, sample_of_held_out_rows
from jagline.trainer.insight.slices import slices_of

from support import FIXTURES, click_rows, free_port, jagline

pytestmark = pytest.mark.slow

QUICK = [
    "train.epochs=2",
    "train.batch_size=200",
    "train.optimizer.lr=0.01",
    "train.tensorboard=false",
    "model.hidden=[16]",
]
MARKUP = ["<script>alert(1)</script>", "$\\frac{$ {{ 7 * 7 }}", "[red]\x1b[31m</td>&amp;"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.attributes = []
        self.text = ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("insight")
    for name, rows, seed in (("train", 3000, 0), ("test", 600, 1)):
        pq.write_table(click_rows(rows, seed), folder / f"{name}.parquet", row_group_size=700)
    files = {"data": folder / "train.parquet", "test": folder / "test.parquet", "label": "clicked"}
    hashed = ["embedding.tables.user_id.encoding=hash", "embedding.tables.user_id.size=8", "data.valid_ratio=0.2"]
    train(None, [*QUICK, "data.ignore=bought"], out=folder / "a", **files)
    train(None, [*QUICK, "data.ignore=bought", *hashed], out=folder / "b", **files)
    return folder


@pytest.fixture(scope="module")
def given_content(folder):
    return report_content(RunRecord(folder / "a"), folder / "test.parquet")


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """Two tasks, trained in memory, with markup in every name and value."""
    rng = np.random.default_rng(0)
    run = tmp_path_factory.mktemp("marked") / "<img src=x>"
    codes = rng.integers(0, 3, (3, 600))
    rows = pa.table({name: np.array(MARKUP)[column] for name, column in zip(MARKUP, codes, strict=True)})
    for name, column in zip(["<b>first", "$second$"], codes, strict=False):
        rows = rows.append_column(name, pa.array(rng.random(600) < 0.1 + 0.4 * column))
    train(None, QUICK, out=run, data=rows, label=["<b>first", "$second$"])
    return run, rows


def test_the_page_is_whole_and_self_contained(folder):
    found = Page(page.write_report(folder / "a"))
    metrics = json.loads((folder / "a" / "metrics.json").read_text())
    assert found.tags.count("svg") > 4
    for part in (
        "How the score moves",
        "A few rows explained",
        "Feature importance",
        "history (sequence)",
        "Metrics by slice",
        "Table health",
        "The bottleneck is",
    ):
        assert part in found.text
    assert f"{metrics['test']['auc']:.4f}" in found.text
    assert all(value.startswith("#") for key, value in found.attributes if key.endswith(("href", "src")))
    assert "://" not in (folder / "a" / "report.html").read_text()


def test_a_report_on_other_rows_headlines_their_figures(folder, given_content):
    results = given_content["tasks"][0]["results"]
    assert list(results) == ["given"]
    assert results["given"] == pytest.approx(evaluate(folder / "a", folder / "test.parquet"), abs=1e-5)


def test_a_report_on_another_log_headlines_its_figures(tmp_path):
    folder = shutil.copytree(FIXTURES / "source_format_1", tmp_path / "stored")
    log = pq.read_table(folder / "log.parquet")
    log = log[: len(log) // 2]
    (task,) = report_content(RunRecord(folder / "run"), log)["tasks"]
    assert task["results"] == {"given": evaluate(folder / "run", log)}
    assert task["results"]["given"] != task["stored_results"]["validation"]


def test_dependence_and_explained_rows_agree_with_predict_and_explain(folder, given_content):
    rows = pq.read_table(folder / "test.parquet")
    predictor = Predictor.load(folder / "a")
    task = given_content["tasks"][0]
    (card,) = (card for card in task["dependence"]["cards"] if card["column"] == "user_id")
    assert len(card["categories"]) == 12
    averaged = pa.table(given_content["sample"].inputs)[: task["dependence"]["rows"]].to_pandas()
    for name, share, (mean,) in card["categories"]:
        assert share == pytest.approx((rows["user_id"].to_numpy() == int(name)).mean())
        assert mean == pytest.approx(predictor.predict(averaged.assign(user_id=int(name))).mean(), abs=1e-5)

    scores = predictor.predict(rows)
    high, middling, low = task["explained"]
    assert [high.score, middling.score, low.score] == pytest.approx(np.quantile(scores, [0.98, 0.5, 0.02]), abs=0.01)
    row = rows.slice(np.abs(scores - high.score).argmin(), 1)
    (expected,) = explain(folder / "a", row).to_pylist()
    shown = {column: value for column, value, _ in high.contributions}
    assert shown["user_id"] == str(row["user_id"][0])
    for column, _, amount in high.contributions[:5]:
        assert amount == pytest.approx(expected[f"contribution_{column}"], abs=1e-4)
    assert 1 / (1 + np.exp(-high.total)) == pytest.approx(high.score, abs=1e-4)


def test_slices_and_importance_agree_with_predict(folder, given_content):
    rows = pq.read_table(folder / "test.parquet")
    record = RunRecord(folder / "a")
    task = given_content["tasks"][0]
    labels = rows["clicked"].to_numpy()
    scores = predict(folder / "a", rows)["score"].to_numpy()
    cities = np.array([city or "(missing)" for city in rows["city"].to_pylist()])
    named = [found for found in task["slices"]["city"] if found["name"] != "(other)"]
    assert len(named) == 6
    for found in named:
        chosen = cities == found["name"]
        expected = chosen.sum(), scores[chosen].mean(), roc_auc_score(labels[chosen], scores[chosen])
        assert (found["rows"], found["predicted"], found["auc"]) == pytest.approx(expected, abs=1e-5)
    drops = {entry.name: entry.lost.difference for entry in task["importances"]}
    assert set(list(drops)[:2]) == {"user_id", "price"}
    order = np.random.default_rng(0).permutation(len(rows))
    shuffled = rows.drop_columns("price").append_column("price", rows["price"].take(order))
    drop = roc_auc_score(labels, scores) - roc_auc_score(labels, record.score(open_source(shuffled)).scores[:, 0])
    assert drops["price"] == pytest.approx(drop, abs=0.05)
    table = feature_importance(folder / "a", folder / "test.parquet").to_pydict()
    assert dict(zip(table["feature"], table["importance"], strict=True)) == drops


def test_the_sample_is_the_runs_own_validation_rows(folder):
    record = RunRecord(folder / "a")
    sample = sample_of_held_out_rows(record)
    assert np.sort(sample.scored.scores[:, 0]) == pytest.approx(
        np.sort(record.stored_scores("valid").scores[:, 0]), abs=1e-5
    )


def test_a_sequence_moves_as_one_and_its_events_keep_their_ages(folder):
    rows = click_rows(50)
    stored = RunRecord(folder / "a").stored
    sample = sample_of_given_rows(stored, stored.open_rows(rows, labelled=True))
    rows = pa.table(sample.columns)
    groups = feature_groups(stored.config)

    def histories(table):
        return [
            (row["history_item_id"], [row["timestamp"] - t for t in row["history_time"]]) for row in table.to_pylist()
        ]

    moved, retimed = (
        pa.table(sample.changed_columns(50, shuffled_columns(sample, 50, groups[name])))
        for name in ("history (sequence)", "timestamp")
    )
    assert histories(moved) != histories(rows) and sorted(histories(moved)) == sorted(histories(rows))
    assert histories(retimed) == histories(rows) and retimed["timestamp"].to_pylist() != rows["timestamp"].to_pylist()


def test_markup_stays_text_and_each_task_has_its_part(marked, tmp_path):
    run, rows = marked
    found = Page(page.write_report(run, rows, tmp_path / "page.html"))
    assert not {"script", "img", "b"} & set(found.tags)
    assert "\x1b" not in found.text
    for name in [*MARKUP, "Task <b>first", "Task $second$", "<img src=x>"]:
        assert name.replace("\x1b", "\\x1b") in found.text
    tasks = report_content(RunRecord(run), rows)["tasks"]
    assert [task["importances"][0].name for task in tasks] == MARKUP[:2]
    assert {row["name"] for row in tasks[0]["slices"][MARKUP[0]]} == set(MARKUP)


def test_a_run_from_a_frame_keeps_its_held_out_rows_and_its_bundle_does_not(marked, folder, tmp_path):
    run, rows = marked
    stored = pq.read_table(run / "scores" / "valid.parquet")
    held_out = rows.take(stored["row"])
    assert stored["inputs"].to_pylist() == held_out.to_pylist()
    assert "inputs" not in pq.read_schema(folder / "a" / "scores" / "valid.parquet").names
    table = feature_importance(run).to_pandas()
    assert table.groupby("task", sort=False)["feature"].first().tolist() == MARKUP[:2]

    export(run, tmp_path / "bundle")
    assert not list((tmp_path / "bundle").rglob("*.parquet"))
    assert feature_importance(tmp_path / "bundle", rows) == feature_importance(run, rows)
    with pytest.raises(UserError, match="holds no rows"):
        feature_importance(tmp_path / "bundle")


def test_a_notebook_gets_the_page_in_a_frame_and_nothing_is_written(marked, tmp_path):
    shown = report(marked[0])
    assert "A few rows explained" in shown.html and not (marked[0] / "report.html").exists()
    assert shown.save(tmp_path / "page.html").read_text() == shown.html
    (tmp_path / "cell.html").write_text(shown._repr_html_())
    cell = Page(tmp_path / "cell.html")
    assert cell.tags == ["iframe"] and {("srcdoc", shown.html), ("sandbox", None)} < set(cell.attributes)


def test_without_its_data_the_rest_is_written(marked, tmp_path):
    run = shutil.copytree(marked[0], tmp_path / "frame")
    scores = run / "scores" / "valid.parquet"
    pq.write_table(pq.read_table(scores).drop_columns("inputs"), scores)  # as earlier releases stored it
    found = Page(page.write_report(run))
    assert "data was in memory" in found.text and "--data P" in found.text and "ROC" in found.text

    pq.write_table(click_rows(400), path := tmp_path / "rows.parquet")
    train(None, QUICK, out=tmp_path / "run", data=path, label="clicked")
    pq.write_table(click_rows(400, seed=5), path)
    assert "has changed since the run" in Page(page.write_report(tmp_path / "run")).text
    path.unlink()
    found = Page(page.write_report(tmp_path / "run"))
    assert "Slices and feature importance are missing" in found.text and found.tags.count("svg") == 4


def test_a_run_on_a_stream_is_reported_and_planned(tmp_path):
    address = f"flight://127.0.0.1:{free_port()}"
    run = tmp_path / "run"

    def produce():
        with StreamProducer(address) as producer:
            producer.send(click_rows(400))

    threading.Thread(target=produce, daemon=True).start()
    metrics = train(
        None, ["train.batch_size=200", "data.stream.idle_timeout=60"], out=run, data=address, label="clicked"
    )
    found = Page(page.write_report(run))
    assert "data was a stream" in found.text and "Table health" in found.text
    assert "Feature importance" in Page(page.write_report(run, click_rows(300))).text
    assert {table["name"] for table in plan(str(run))["tables"]} == set(metrics["tables"])


def test_an_unfinished_run_is_reported_and_compared(folder, tmp_path):
    run = shutil.copytree(folder / "a", tmp_path / "run")
    shutil.rmtree(run / "scores")
    (run / "metrics.json").unlink()
    found = Page(page.write_report(run))
    assert "not finished" in found.text and "Feature importance" in found.text and "ROC" in found.text
    assert "is not finished" in " ".join(comparison.describe(comparison.compare([folder / "a", run])).split())


def test_mistakes_are_refused(folder, monkeypatch):
    with pytest.raises(UserError, match="not an HTML page"):
        page.write_report(folder / "a", out=folder / "test.parquet")
    with pytest.raises(UserError, match="has no column 'clicked'"):
        page.write_report(folder / "a", click_rows(10).drop_columns("clicked"))
    with pytest.raises(UserError, match="recommends items"):
        feature_importance(FIXTURES / "source_format_1" / "bundle")
    with pytest.raises(UserError, match="at least two"):
        comparison.compare([folder / "a"])
    monkeypatch.setattr(page, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install matplotlib jinja2"):
        page.write_report(folder / "a")


@pytest.mark.parametrize(
    ("values", "names"),
    [
        (list(range(100)), ["0 to 24", "25 to 49", "50 to 74", "75 to 99"]),
        ([0] * 90 + list(range(1, 11)), ["0", "1 to 10"]),
        ([[7] * length for length in [1, 2, 3] + [4] * 20], ["length 1 to 3", "length 4"]),
    ],
)
def test_slices_cover_each_row_once(values, names):
    slices = [(name, rows) for name, rows in slices_of(Values.of(pa.array(values), None), True, None) if rows.any()]
    assert [name for name, _ in slices] == names
    assert (sum(rows for _, rows in slices) == 1).all()


def test_curves_match_scikit_learn():
    rng = np.random.default_rng(0)
    scores = rng.random(4000).round(2)
    positive = rng.random(4000) < scores
    expected = {
        (round(x, 9), round(y, 9))
        for x, y, _ in zip(*roc_curve(positive, scores, drop_intermediate=False), strict=True)
    }
    points = {(round(x, 9), round(y, 9)) for x, y in zip(*charts.roc_points(positive, scores), strict=True)}
    assert {(0, 0), (1, 1)} < points <= expected and len(points) > 50
    predicted, actual = charts.calibration_points(positive, scores)
    assert len(actual) == 20 and actual == pytest.approx(predicted, abs=0.1)


def test_expected_collisions_match_the_real_hash(folder):
    rows = hashed_rows(np.arange(20_000, dtype=np.uint64), 30_000)
    assert collision_share(20_000, 30_000) == pytest.approx((np.bincount(rows)[rows] > 1).mean(), abs=0.015)
    worst = table_health(RunRecord(folder / "b"))[0]
    assert (worst["name"], worst["collisions"]) == ("user_id", pytest.approx(1 - (7 / 8) ** 39, abs=0.06))
    assert "raise its size" in worst["warnings"][0]


def test_the_bottleneck_is_the_largest_part():
    seconds = {"training": 10, "data": 6, "lookup": 1, "communication": 1, "validation": 1, "final_checkpoint": 1}
    spent = time_spent(seconds, 2, "cuda")
    assert [part["seconds"] for part in spent["parts"]] == [6, 1, 2, 1, 1, 1]
    assert spent["sentence"].startswith("The bottleneck is waiting for data, with 50.0%")
    assert "host-side" in spent["remarks"][0]


def test_a_runs_plan_has_the_tables_that_it_trained(marked):
    trained = json.loads((marked[0] / "metrics.json").read_text())["tables"]
    for given in (marked[0], marked[0] / "config.yaml"):
        planned = plan(str(given), world_size=2)["tables"]
        assert {table["name"]: table["rows"] for table in planned} == {name: t["rows"] for name, t in trained.items()}


def test_delong_matches_the_naive_formula_and_a_bootstrap():
    rng = np.random.default_rng(0)
    positive = rng.random(500) < 0.3
    first = (positive + rng.normal(size=500)).round(1)
    second = (first + 0.3 * positive + 0.5 * rng.normal(size=500)).round(1)
    found = auc_difference(positive, first, second)
    assert found.difference == pytest.approx(roc_auc_score(positive, second) - roc_auc_score(positive, first))

    wins = np.array([(np.sign(s[positive, None] - s[~positive]) + 1) / 2 for s in (first, second)])
    covariance = np.cov(wins.mean(2)) / positive.sum() + np.cov(wins.mean(1)) / (~positive).sum()
    error = np.sqrt(covariance[0, 0] + covariance[1, 1] - 2 * covariance[0, 1])
    assert (found.high - found.low) / 2 == pytest.approx(1.959964 * error)
    gain = wins[1] - wins[0]
    draws = [
        gain[rng.integers(0, len(gain), len(gain))][:, rng.integers(0, gain.shape[1], gain.shape[1])].mean()
        for _ in range(1000)
    ]
    assert (found.low, found.high) == pytest.approx(np.quantile(draws, [0.025, 0.975]), abs=0.004)
    assert auc_difference(positive, first, first).p_value == 1


def test_compare_pairs_only_the_same_rows(folder):
    result = json.loads(jagline("compare", folder / "a", folder / "b", "--json").stdout)
    assert result["config"]["data.valid_ratio"] == [0.1, 0.2] and "train.epochs" not in result["config"]
    valid, test = result["differences"]
    assert (valid["paired"], valid["reason"]) == (False, "the runs hold out different rows")
    first, second = (run["metrics"]["test"]["clicked"]["auc"] for run in result["runs"])
    assert test["difference"] == pytest.approx(second - first) and test["high"] < 0
    assert "worse" in (shown := comparison.describe(result)) and "--data P" in shown

    (common,) = comparison.compare([folder / "a", folder / "b"], folder / "test.parquet")["differences"]
    assert (common["low"], common["high"]) == pytest.approx((test["low"], test["high"]), abs=1e-4)


def test_compare_counts_the_transforms_that_only_some_runs_have(folder):
    result = comparison.compare([folder / "a", folder / "b"])
    result["config"] = {f"transforms.cross{n}.{key}": ["x", None] for n in range(30) for key in ("type", "columns")}
    result["config"] |= {"transforms.both.smoothing": [1, 2], "model.name": ["gated", "dcnv2"]}
    lines = [line.split() for line in comparison.describe(result).splitlines()]
    assert lines[1:4] == [
        ["model.name", "gated", "dcnv2"],
        ["transforms.both.smoothing", "1", "2"],
        ["transforms", "that", "not", "all", "have", "30", "0"],
    ]


def test_other_data_or_labels_are_not_paired(folder, tmp_path):
    rows = pq.read_table(folder / "test.parquet")
    same_labels = click_rows(600, seed=9).drop_columns("clicked").append_column("clicked", rows["clicked"])
    train(None, QUICK, out=tmp_path / "c", data=folder / "train.parquet", test=same_labels, label="clicked")
    train(None, QUICK, out=tmp_path / "d", data=folder / "train.parquet", label="bought")
    found = comparison.compare([folder / "a", tmp_path / "c", tmp_path / "d"])["differences"]
    assert [entry.get("reason") for entry in found[:3]] == [
        None,
        "the labels differ",
        "the rows come from different data",
    ]
    assert "no stored test scores" in found[3]["reason"]
