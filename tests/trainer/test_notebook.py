"""Runs, bundles and classes, as a notebook passes them around."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch import nn

from jagline.trainer import Predictor, evaluate, export, train

from support import click_rows
from support.serving import CONFIG, run_scores, train_small


def test_a_predictor_takes_a_run_and_evaluate_a_bundle(tmp_path):
    pq.write_table(pa.table({"user_id": np.arange(40), "tier": np.arange(40) % 3}), tmp_path / "users.parquet")
    rows, other = (click_rows(256, seed).append_column("w", [np.arange(256) % 3 + 1.0]) for seed in (0, 1))
    joins = f"data.joins=[{{path: {tmp_path / 'users.parquet'}, key: user_id}}]"
    train_small(run := tmp_path / "run", "data.weight=w", "data.group=user_id", joins, data=rows)
    np.testing.assert_allclose(Predictor.load(run).predict(other), run_scores(run, other), atol=1e-5)
    export(run, tmp_path / "bundle")
    expected, found = (evaluate(model, other)["tasks"] for model in (run, tmp_path / "bundle"))
    assert {"gauc", "weighted_auc"} <= found["bought"].keys()
    assert found == {task: pytest.approx(figures, abs=1e-4) for task, figures in expected.items()}


def test_model_name_takes_a_class(tmp_path):
    class Linear(nn.Module):
        def __init__(self, shapes, config):
            super().__init__()
            self.layer = nn.Linear(shapes.dense, shapes.outputs)

        def forward(self, inputs):
            return self.layer(inputs.dense) + inputs.fields.mean((1, 2))[:, None]

    train(CONFIG | {"model": {"name": Linear}}, out=tmp_path, data=(rows := click_rows(256)), label="clicked")
    predictor = Predictor.load(tmp_path)
    assert (
        type(predictor.weights.dense.head) is Linear
        and "test_notebook:Linear" in (tmp_path / "config.yaml").read_text()
    )
    np.testing.assert_allclose(predictor.predict(rows), run_scores(tmp_path, rows)[:, 0], atol=1e-5)
