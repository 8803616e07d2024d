"""Runs, bundles and classes, as a notebook passes them around."""

import json
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch import nn

from jagline.trainer import Predictor, evaluate, export, train

from support import TESTS, TIMEOUT, click_rows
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
    frame = rows.to_pandas()
    sparse = frame.astype({"price": "Sparse[float64]"})
    np.testing.assert_array_equal(predictor.predict(sparse), predictor.predict(frame))


def test_results_show_as_tables_in_which_names_stay_text(tmp_path):
    rows = click_rows(256).rename_columns({"bought": "<b>"})
    metrics = train(CONFIG, out=tmp_path, data=rows, test=rows, label=["clicked", "<b>"])
    assert metrics == json.loads((tmp_path / "metrics.json").read_text())

    def table_of(result):
        page = ElementTree.fromstring(f"<div>{result._repr_html_()}</div>")
        header, *lines = ([cell.text for cell in line] for line in page.iter("tr"))
        return {line[0]: dict(zip(header, line, strict=True)) for line in lines}

    auc = f"{metrics['test']['tasks']['<b>']['auc']:.4f}"
    assert table_of(metrics)["Test: <b>"]["AUC"] == table_of(evaluate(tmp_path, rows))["<b>"]["AUC"] == auc


CELL = """
from jagline.trainer import train
from support import click_rows

train(None, ["train.epochs=3", "train.patience=null"], data=click_rows(256), label="clicked", out="run")
"""
QUIET_CELL = """
import logging
from jagline.trainer.training.progress_bars import open_bar, titled_bars

with titled_bars("<i>"):
    logging.getLogger("jagline").setLevel(logging.ERROR)
    open_bar(4).update("half", 2)
assert open_bar(4) is None
"""


@pytest.mark.slow
def test_a_kernel_shows_bars_and_then_a_table(tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    for variable in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    updates = []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, cell, index):
            if message["msg_type"] == "update_display_data":
                updates.append(message["content"]["data"]["text/html"])
            return super().process_message(message, cell, index)

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in (CELL, QUIET_CELL)])
    Client(notebook, timeout=TIMEOUT, resources={"metadata": {"path": str(tmp_path)}}).execute()
    trained, quiet = (cell.outputs for cell in notebook.cells)
    assert any("<progress value=" in update and "Epoch 3" in update and "AUC" in update for update in updates)
    *bars, result = (output.data["text/html"] for output in trained if output.output_type != "stream")
    assert bars == ["", ""] and "<th>Validation</th>" in result  # the second bar is the final pass's
    log = "".join(output.text for output in trained if output.output_type == "stream")
    assert "Training ended" in log and "Epoch" not in log
    assert [output.data["text/html"] for output in quiet] == ['<progress value="2" max="4"></progress> &lt;i&gt;. half']
