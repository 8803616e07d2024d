"""Regression, multi-class, soft and ruled labels in one model, from training to serving."""

import json
import re

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.configs import UserError, load_config
from jagline.trainer import Predictor, evaluate, export, predict, train
from jagline.trainer.insight.comparison import compare, describe
from jagline.trainer.insight.page import write_report
from jagline.trainer.models.registry import RANKERS

from support.metrics import expected_metrics
from support.serving import serving
from support.worker import run_calls

GENRES = np.array(["comedy", "drama", "horror"])
TASKS = {
    "liked": {"label": "stars", "positive": [4, 5]},
    "seconds": {},
    "genre": {"type": "multiclass"},
    "watched": {"type": "binary"},
}
QUICK = {"train.epochs": 6, "train.batch_size": 100, "train.optimizer.lr": 0.01, "train.tensorboard": False}
QUICK |= {"model.name": "mlp", "model.hidden": [16], "train.patience": None}


def rows(count, seed=0):
    rng = np.random.default_rng(seed)
    user = rng.integers(0, 60, count)
    item = rng.integers(0, 9, count)
    x = rng.normal(size=count)
    return pa.table(
        {
            "user_id": user,
            "item_id": item,
            "x": x,
            "w": rng.integers(1, 4, count),
            "stars": np.clip(3 + np.round(x + rng.normal(size=count) / 2), 1, 5).astype(int),
            "seconds": pa.array(np.exp(5 + item / 3 + rng.normal(size=count) / 2), mask=rng.random(count) < 0.05),
            "genre": GENRES[np.where(rng.random(count) < 0.8, item % 3, rng.integers(0, 3, count))],
            "watched": 1 / (1 + np.exp(-x - rng.normal(size=count) / 2)),
        }
    )


TRAIN = rows(3000)
TEST = rows(500, seed=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    pq.write_table(TRAIN, folder / "train.parquet")
    pq.write_table(TEST, folder / "test.parquet")
    for name, keys in (("run", QUICK), ("short", QUICK | {"train.max_steps": 3})):
        files = {"data": folder / "train.parquet", "test": folder / "test.parquet"}
        train({"tasks": TASKS, "data": {"weight": "w"}}, keys, out=folder / name, **files)
    return folder


@pytest.fixture(scope="module")
def scores(folder):
    return predict(folder / "run", TEST)


def test_each_task_is_learned_and_comes_back_in_its_own_units(folder, scores):
    classes = [f"score_genre_{genre}" for genre in GENRES]
    assert scores.column_names == ["score_liked", "score_seconds", "prediction_genre", *classes, "score_watched"]
    config = load_config(folder / "run" / "config.yaml")
    item = TEST["item_id"].to_numpy()
    assert (config.tasks["seconds"].loss, config.tasks["watched"].soft) == ("tweedie", True)
    assert np.median(np.abs(scores["score_seconds"].to_numpy() / np.exp(5 + item / 3 + 1 / 8) - 1)) < 0.15
    assert scores["prediction_genre"].to_pylist() == GENRES[item % 3].tolist()
    assert np.abs(scores["score_watched"].to_numpy() - TEST["watched"].to_numpy()).mean() < 0.1
    assert json.loads((folder / "run" / "metrics.json").read_text())["test"]["tasks"]["liked"]["auc"] > 0.9


@pytest.mark.parametrize("ranks", [1, 2])
def test_metrics_equal_the_references_on_any_ranks_exact_or_bounded(folder, scores, ranks):
    overrides = [[], ["train.exact_metric_rows=499"]]
    calls = [["evaluate", [folder / "run", folder / "test.parquet", keys], {}] for keys in overrides]
    exact, bounded = (found["tasks"] for found in run_calls(ranks, folder, calls))
    cases = {
        "liked": ("binary", TEST["stars"].to_numpy() >= 4),
        "seconds": ("regression", TEST["seconds"].to_numpy()),
        "genre": ("multiclass", np.searchsorted(GENRES, TEST["genre"].to_numpy())),
    }
    for task, (kind, labels) in cases.items():
        known = ~np.isnan(labels := labels.astype(float))
        own = np.column_stack([scores[name] for name in scores.column_names if name.startswith(f"score_{task}")])[known]
        for prefix, weights in (("", np.ones(known.sum())), ("weighted_", TEST["w"].to_numpy()[known])):
            expected = expected_metrics(kind, labels[known], own, TEST["user_id"].to_numpy()[known].tolist(), weights)
            for name, value in expected.items():
                assert exact[task][prefix + name] == pytest.approx(value, rel=1e-5), (task, prefix + name)
                assert bounded[task][prefix + name] == pytest.approx(value, rel=0.01), (task, prefix + name)


def test_rows_to_evaluate_on_need_no_weights(folder):
    unweighted = evaluate(folder / "run", TEST.drop_columns("w"))
    assert unweighted["auc"] > 0.9 and "weighted_auc" not in unweighted
    holes = TEST.set_column(3, "w", pa.array([None] + [1] * 499))
    assert evaluate(folder / "run", holes) == unweighted


def test_the_bundle_its_onnx_graph_and_the_server_give_the_runs_scores(folder, scores):
    export(folder / "run", folder / "bundle", onnx=True)
    predictor = Predictor.load(folder / "bundle")
    some = TEST.select(["user_id", "item_id", "x"])[:20]
    expected = np.column_stack([scores[name][:20] for name in predictor.score_names])
    np.testing.assert_allclose(predictor.predict(some), expected, rtol=1e-4)
    session = onnxruntime.InferenceSession(folder / "bundle" / "model.onnx")
    np.testing.assert_allclose(session.run(None, predictor.onnx_inputs(some))[0], expected, rtol=1e-4)
    assert predict(folder / "bundle", TEST)["prediction_genre"] == scores["prediction_genre"]
    with serving(folder / "bundle") as (client, _):
        answer = client.post("/predict", json={"rows": some.to_pylist()}).json()
        assert answer["classes"] == {"genre": GENRES.tolist()}
        np.testing.assert_allclose(np.column_stack(list(answer["tasks"].values())), expected, rtol=1e-4)
        ranked = client.post("/rank", json={"candidates": some.to_pylist(), "task": "genre=drama", "top_k": 3}).json()
        assert ranked["indices"] == np.argsort(-expected[:, 3])[:3].tolist()
        assert "genre=" in client.post("/rank", json={"candidates": some.to_pylist(), "task": "genre"}).json()["error"]


def test_report_and_compare_judge_each_task_by_its_own_metric(folder):
    page = write_report(folder / "run").read_text()
    assert all(text in page for text in ("RMSE added", "log loss added", "AUC lost", "weighted PR-AUC", "NDCG@10"))
    result = compare([folder / "short", folder / "run"])
    found = {entry["task"]: entry for entry in result["differences"] if entry["split"] == "test"}
    assert [entry["metric"] for entry in found.values()] == ["auc", "rmse", "logloss", "logloss"]
    before, after = (run["metrics"]["test"]["seconds"]["rmse"] for run in result["runs"])
    assert found["seconds"]["difference"] == pytest.approx(after - before) and found["seconds"]["high"] < 0
    assert describe(result).count(", test") == 4 and re.search("test seconds RMSE: -.*, better", describe(result))


@pytest.mark.parametrize("head", list(RANKERS))
def test_every_head_gives_each_task_its_width(head):
    import torch

    from jagline.trainer.models import Inputs, Shapes
    from jagline.trainer.models.registry import build_head

    shapes = Shapes(("a", "b"), 8, 2, (), ("x", "y", "z"), (1, 3, 1), (True, False, True))
    model = build_head(shapes, load_config({"model": {"name": head}}).model).eval()
    assert model(Inputs(torch.randn(4, 2, 8), torch.randn(4, 2), [])).shape == (4, 5)


def labelled(values):
    return TRAIN.select(["item_id", "x"])[: len(values)].append_column("y", pa.array(values))


@pytest.mark.parametrize(
    ("values", "task", "expected"),
    [
        (np.arange(300) % 50, {}, {"type": "regression", "loss": "squared"}),
        (np.arange(300) % 4 / 2, {}, {"type": "regression"}),
        (np.arange(300) % 5, {"type": "multiclass"}, {"classes": [0, 1, 2, 3, 4]}),
        (np.arange(300) % 5, {"threshold": 3}, {"type": "binary"}),
        (np.arange(300) % 5, {}, "not binary.*positive=VALUE.*type=multiclass.*type=regression"),
        ([0, 1] * 149 + [0.5, 2], {}, "not binary"),
        (["yes", "no"] * 149 + ["yse", "no"], {}, "not binary.*type=multiclass"),
        ([str(n) for n in range(299)] + ["n.a."], {}, "holds text.*'n.a.'"),
        (np.arange(300) - 5, {"loss": "poisson"}, "goes down to -"),
        (np.arange(300), {"loss": "sqared"}, "Did you mean 'squared'"),
        (np.arange(300), {"type": "regression", "positive": 1}, "tasks.y.positive does not apply to a regression"),
        (np.arange(300) / 200, {"soft": True}, "row .*not between 0 and 1"),
        (np.arange(300) % 5, {"classes": [0, 1, 2]}, "not among the task's 3 classes"),
        (np.arange(300) % 5, {"threshold": 9}, "only one class"),
    ],
)
def test_a_label_is_read_as_its_values_suggest_or_refused_with_the_key(tmp_path, values, task, expected):
    def run():
        return train({"tasks": {"y": task}}, QUICK | {"train.epochs": 1}, data=labelled(values), out=tmp_path)

    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            run()
    else:
        run()
        assert load_config(tmp_path / "config.yaml").tasks["y"].model_dump().items() >= expected.items()


def test_a_task_a_metric_and_a_feature_type_from_outside_work_together(tmp_path):
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 5, 3000)
    data = pa.table({"title": ["x" * length for length in lengths], "y": lengths + rng.random(3000)})
    config = {
        "tasks": {"y": {"type": "support.own_task:Percentile", "options": {"share": 0.9}}},
        "features": {"title": {"type": "support.own_feature:TextLength", "options": {"longest": 5}}},
        "train": {"metrics": ["support.own_metric:Coverage"]},
    }
    metrics = train(config, QUICK, data=data, out=tmp_path / "run")
    assert metrics["valid"]["support.own_metric:Coverage"] == pytest.approx(0.9, abs=0.07)
    export(tmp_path / "run", tmp_path / "bundle")
    with pytest.raises(UserError, match=r"would import and run .*own_task:Percentile"):
        Predictor.load(tmp_path / "bundle")
    found = Predictor.load(tmp_path / "bundle", allow_custom_head=True).predict([{"title": "x"}, {"title": "xxx"}])
    assert found == pytest.approx([1.9, 3.9], abs=0.15)
