"""Every metric against scikit-learn or a naive loop, whole and merged from parts."""

import itertools

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from jagline.batches.features.encoder import NO_GROUP
from jagline.configs import UserError, load_config
from jagline.trainer.evaluation.scored import Scored
from jagline.trainer.tasks.metrics.registry import MetricSpec
from jagline.trainer.tasks.monitor import Monitor
from jagline.trainer.tasks.registry import Tasks

from support.metrics import expected_metrics

TASKS = {
    "binary": {"positive": 1},
    "regression": {"type": "regression", "loss": "squared", "offset": 2.0, "unit": 1.5},
    "multiclass": {"type": "multiclass", "classes": ["a", "b", "c"]},
}


def rows_of(kind, labels, outputs, groups=None, weights=None):
    tasks = Tasks(load_config({"tasks": {"y": TASKS[kind]}}))
    outputs = np.asarray(outputs, np.float32).reshape(len(labels), tasks.width)
    scores = tasks.scores(torch.from_numpy(outputs))
    scored = Scored(np.arange(len(labels)), labels[:, None], scores, tasks, outputs, groups=groups)
    known = scored.known(0)
    rows = scored.task(0)
    rows.weights = rows.weights if weights is None else weights[known]
    return tasks[0], rows


def measure(name, task, rows):
    return MetricSpec.parse(name).measure(task, rows)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", TASKS)
def test_metrics_equal_the_references_with_ties_null_labels_and_weights(kind, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, {"binary": 2, "regression": 5, "multiclass": 3}[kind], 300).astype(float)
    signal = labels[:, None] == np.arange(3) if kind == "multiclass" else labels[:, None]
    outputs = (rng.normal(size=signal.shape) + signal).round(seed % 3)
    labels[rng.random(300) < 0.1] = np.nan
    groups = np.where(rng.random(300) < 0.05, NO_GROUP, rng.integers(0, 80, 300) + 2**60)
    task, rows = rows_of(kind, labels, outputs, groups, rng.random(300) * 3 if seed % 2 else None)
    keys = [None if group == NO_GROUP else group for group in rows.groups]
    expected = expected_metrics(kind, rows.labels, rows.scores, keys, rows.weights, k=3)
    for name, value in expected.items():
        assert measure(name, task, rows) == pytest.approx(value), name
        parts = [MetricSpec.parse(name).build(task) for _ in range(3)]
        for metric, chosen in zip(parts, np.split(np.arange(len(rows.labels)), [100, 100]), strict=True):
            metric.update(rows.take(chosen))
        for other in parts[1:]:
            parts[0].merge(other.state())
        assert parts[0].compute() == pytest.approx(value), name


def test_tied_scores_count_as_the_mean_over_their_orders():
    labels = np.array([0.0, 1, 0, 1, 0])
    logits = [2, 1, 1, 1, 1]
    task, rows = rows_of("binary", labels, logits, np.zeros(5, np.int64))
    orders = [[0, *order] for order in itertools.permutations(labels[1:])]
    assert measure("recall@3", task, rows) == pytest.approx(np.mean([sum(order[:3]) / 2 for order in orders]))
    firsts = np.array([order.index(1) + 1 for order in orders])
    assert measure("mrr@3", task, rows) == pytest.approx(np.mean((firsts <= 3) / firsts))


def test_a_soft_label_is_that_share_of_a_positive_row():
    rng = np.random.default_rng(0)
    task, rows = rows_of("binary", labels := rng.random(100), rng.normal(size=100) + labels)
    both = {"y_true": np.repeat([1, 0], 100), "sample_weight": np.concatenate([labels, 1 - labels])}
    assert measure("auc", task, rows) == pytest.approx(sk.roc_auc_score(y_score=np.tile(rows.score, 2), **both))
    assert measure("logloss", task, rows) == pytest.approx(
        sk.log_loss(both.pop("y_true"), np.tile(rows.score, 2), **both)
    )


def test_binned_areas_are_within_their_bound():
    rng = np.random.default_rng(0)
    task, rows = rows_of("binary", labels := rng.integers(0, 2, 2000) * 1.0, (rng.normal(size=2000) + labels) / 500)
    found = {}
    for name in ("auc", "pr_auc", "auc_error_bound"):
        (metric := MetricSpec.parse(name).build(task, bounded=True)).update(rows)
        found[name] = metric.compute()
    assert 0 < abs(found["auc"] - sk.roc_auc_score(labels, rows.score)) <= found["auc_error_bound"] < 0.02
    assert found["pr_auc"] == pytest.approx(sk.average_precision_score(labels, rows.score), abs=0.02)


def test_what_the_rows_cannot_define_is_none():
    assert measure("auc", *rows_of("binary", np.array([1.0, 0, 1, 0]), np.zeros(4))) == 0.5
    task, rows = rows_of("binary", np.ones(3), np.zeros(3), np.zeros(3, np.int64))
    assert [measure(name, task, rows) for name in ("auc", "gauc", "logloss")] == [None, None, pytest.approx(np.log(2))]
    assert {measure(name, task, rows.take(np.arange(0))) for name in task.metrics + task.group_metrics} == {None}


def monitor(tasks, name=None, **data):
    return Monitor(load_config({"tasks": tasks, "train": {"monitor": name}, "data": data}))


def test_several_tasks_are_monitored_by_one_metric():
    two = {"a": TASKS["binary"], "b": TASKS["binary"] | {"weight": 2}}
    found = {"a": {"auc": 0.7, "logloss": 0.5, "loss": 0.5}, "b": {"auc": 0.6, "logloss": 0.1, "loss": 3, "rmse": 9}}
    assert monitor(two)({"tasks": found}) == pytest.approx(0.7 + 2 * 0.6)
    assert monitor(two, "b/logloss")({"tasks": found}) == -0.1
    assert monitor(two | {"b": TASKS["regression"]})({"tasks": found}) == -3.5
    found["b"]["auc"] = None
    assert monitor(two)({"tasks": found}) == 0.7
    found["a"]["auc"] = None
    assert monitor(two)({"tasks": found}) == pytest.approx(-0.5 - 2 * 0.1)
    assert monitor({"a": TASKS["binary"]}, "calibration")({"calibration": 1.25}) == -0.25


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("aucc", "no metric 'aucc'. Did you mean 'auc'"),
        ("gauc", "data.group"),
        ("weighted_auc", "data.weight"),
        ("auc@5", "no cut-off"),
        ("positive_rate", "says nothing about the model"),
        ("z/auc", "no task 'z'"),
        ("b/auc", "does not measure the task 'b'"),
    ],
)
def test_a_monitor_that_cannot_work_is_refused(name, message):
    with pytest.raises(UserError, match=f"train.monitor: .*{message}"):
        monitor({"a": TASKS["binary"], "b": TASKS["regression"]}, name)
