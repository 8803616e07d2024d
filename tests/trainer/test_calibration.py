"""Calibration against scikit-learn, sampled negatives, and averaged weights against a plain loop."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression

from jagline.configs import load_config
from jagline.trainer import evaluate, predict, train
from jagline.trainer.evaluation.calibrating import fit_calibration
from jagline.trainer.network.averaging import WeightAverage
from jagline.trainer.tasks.registry import Tasks

QUICK = {"epochs": 2, "tensorboard": False}


def rare_clicks(rows, seed, negative_rate=1.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    clicked = rng.random(rows) < 1 / (1 + np.exp(3 - x))
    return pa.table({"x": x, "clicked": clicked}).filter(clicked | (rng.random(rows) < negative_rate))


def test_each_kind_of_task_finds_the_best_scale_and_shift():
    tasks = {"b": {"type": "binary", "loss": "focal"}, "r": {"type": "regression", "loss": "squared"}}
    tasks = Tasks(load_config({"tasks": tasks | {"m": {"type": "multiclass", "classes": [0, 1, 2]}}}))
    rng = np.random.default_rng(0)
    rows = 30_000
    outputs = 3 * rng.normal(size=(rows, 5))
    weights = rng.random(rows) * 2
    binary = 0.3 * outputs[:, 0] - 1 + rng.logistic(size=rows) > 0
    amount = 0.5 * outputs[:, 1] + 2 + rng.normal(size=rows)
    classes = (0.4 * outputs[:, 2:] + [0.5, 0, -0.5] + rng.gumbel(size=(rows, 3))).argmax(1)
    labels = np.stack([binary, amount, np.where(np.arange(rows) % 9, classes, np.nan)], 1)
    fit = fit_calibration(tasks, [0.0] * 5, *map(torch.from_numpy, (outputs, labels, weights)))
    logistic = LogisticRegression(C=1e9).fit(outputs[:, :1], binary, weights)
    linear = LinearRegression().fit(outputs[:, 1:2], amount, weights)
    assert fit.scale[:2] == pytest.approx([logistic.coef_.item(), linear.coef_.item()], abs=0.005)
    assert fit.shift[:2] == pytest.approx([logistic.intercept_.item(), linear.intercept_], abs=0.005)
    assert fit.scale[2:] + fit.shift[2:] == pytest.approx([0.4, 0.4, 0.4, 0.5, 0, -0.5], abs=0.04)


def test_calibration_never_turns_the_order_of_scores_round():
    tasks = Tasks(load_config({"tasks": {"b": {}}}))
    outputs = torch.linspace(-9, 9, 1000)[:, None]
    fit = fit_calibration(tasks, [0.0], outputs, (outputs < 0).float(), torch.ones(1000))
    assert 0 < fit.scale[0] < 0.05


@pytest.mark.parametrize("exact_rows", [10**6, 100])
def test_a_run_is_calibrated_to_its_validation_rows_and_stores_that(exact_rows, tmp_path):
    valid = rare_clicks(8000, 1)
    config = {"train": QUICK | {"loss": "focal", "exact_metric_rows": exact_rows}}
    metrics = train(config, data=rare_clicks(8000, 0, 0.2), valid=valid, label="clicked", out=tmp_path)
    assert metrics["valid"] == evaluate(tmp_path, valid)
    assert metrics["valid"]["calibration"] == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("validation", ["split off", "whole", "none"])
def test_scores_are_corrected_for_sampled_negatives(validation, tmp_path):
    config = {"tasks": {"clicked": {"negative_rate": 0.1}}, "train": QUICK | {"decay": "linear", "decay_to": 0}}
    config["data"] = {"valid_ratio": 0 if validation == "none" else 0.3}
    valid = rare_clicks(10_000, 1) if validation == "whole" else None
    train(config, data=rare_clicks(30_000, 0, 0.1), valid=valid, out=tmp_path)
    whole = rare_clicks(30_000, 2)
    assert predict(tmp_path, whole)["score"].to_numpy().mean() == pytest.approx(0.0693, rel=0.15)


def test_the_average_scores_and_the_last_weights_train():
    layer = torch.nn.Linear(1, 1, bias=False)
    average = WeightAverage(layer, 16)
    expected = 0.0
    for step in range(1, 101):
        layer.weight.data.fill_(step)
        average.update(step)
        if step % 4 == 0:
            expected += (step - expected) * min(max(4 / 16, 8 / (step + 4)), 1)
    with average.applied():
        assert layer.weight.item() == pytest.approx(expected) and 80 < expected < 92
    assert layer.weight.item() == 100
