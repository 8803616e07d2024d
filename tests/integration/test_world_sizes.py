"""Any number of ranks gives every row once, the same metrics, and a run that loads at any other number."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from jagline.trainer.models.registry import RANKERS
from jagline.trainer.runs.audit import audit
from jagline.trainer.runs.folder import RunFolder

from support import click_rows, finish, free_port, start, torchrun_command
from support.worker import run_calls

SIZES = {"none": [0], "one": [1], "many": [0, 1, 450, 0, 2, 147]}
SMALL = ["model.hidden=[16]", "model.width=8", "model.blocks=1", "train.tensorboard=false", "train.batch_size=64"]
MIXED = [
    "embedding.tables.user_id.sharding=row_wise",
    "embedding.tables.item_id.sharding=column_wise",
    "embedding.tables.city.sharding=data_parallel",
    "embedding.tables.tags.dim=6",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    pq.write_table(click_rows(1001), folder / "train.parquet")
    for name, sizes in SIZES.items():
        (folder / name).mkdir()
        table = click_rows(600, seed=1).append_column("number", [np.arange(600)])
        for place, size in enumerate(sizes):
            pq.write_table(
                table.slice(sum(sizes[:place]), size), folder / name / f"{place}.parquet", row_group_size=100
            )
    return folder


@pytest.fixture(scope="module")
def results(folder):
    def train(out, *keys, label="clicked"):
        return [
            "train",
            [None, [*SMALL, *keys]],
            {"data": folder / "train.parquet", "label": label, "out": folder / out},
        ]

    results = {}
    for ranks in (2, 1, 3):
        calls = {
            "train": train(
                f"run-{ranks}",
                "data.ignore=[bought]",
                "train.epochs=2",
                "model.batch_norm=true",
                "train.optimizer.name=sgd",
                "train.optimizer.lr=0.1",
                *MIXED,
            )
        }
        for name in SIZES:
            calls[name] = ["evaluate", [folder / "run-2", folder / name], {}]
            calls[f"predict-{name}"] = [
                "predict",
                [folder / "run-2", folder / name, folder / f"{name}-{ranks}.parquet", ["number"]],
                {},
            ]
        calls["binned"] = ["evaluate", [folder / "run-2", folder / "many", ["train.exact_metric_rows=300"]], {}]
        calls["tiny"] = train(f"tiny-{ranks}", "train.batch_size=2", "train.max_steps=5", "model.batch_norm=true")
        if ranks == 2:
            calls |= {
                head: train(
                    head,
                    f"model.name={head}",
                    "train.max_steps=15",
                    "data.split=random",
                    "train.optimizer.lr=0.01",
                    label=["clicked", "bought"],
                )
                for head in RANKERS
            }
        results[ranks] = dict(zip(calls, run_calls(ranks, folder, list(calls.values())), strict=True))
    return results


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("name", SIZES)
def test_every_row_is_scored_once_and_in_order(folder, results, name, ranks):
    scores, alone = (pq.read_table(folder / f"{name}-{count}.parquet") for count in (ranks, 1))
    assert scores.column_names == ["number", "score"]
    assert scores["number"].to_pylist() == list(range(sum(SIZES[name])))
    np.testing.assert_allclose(scores["score"], alone["score"], atol=1e-6)
    assert results[ranks][name] == pytest.approx(results[1][name], abs=1e-6)
    assert results[ranks][name]["rows"] == sum(SIZES[name])


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_metrics_equal_scikit_learn_on_the_predictions(folder, results, ranks):
    labels = click_rows(600, seed=1)["clicked"]
    scores = pq.read_table(folder / f"many-{ranks}.parquet")["score"]
    exact = results[ranks]["many"]
    binned = results[ranks]["binned"]
    assert 0.8 < exact["auc"] == pytest.approx(roc_auc_score(labels, scores), abs=1e-12)
    assert exact["logloss"] == pytest.approx(log_loss(labels, scores), abs=1e-9)
    assert abs(binned["auc"] - exact["auc"]) <= binned["auc_error_bound"] + 1e-12 < 1e-3
    assert (binned["rows"], binned["logloss"]) == (600, pytest.approx(exact["logloss"]))


@pytest.mark.parametrize("ranks", [2, 3])
def test_small_data_trains_the_same_model_at_any_world_size(folder, results, ranks):
    assert results[ranks]["train"]["valid"]["auc"] > 0.8
    assert results[ranks]["train"]["valid"]["logloss"] == pytest.approx(
        results[1]["train"]["valid"]["logloss"], abs=1e-3
    )
    assert [(epoch["rows"], epoch["status"]) for epoch in audit(RunFolder(folder / f"run-{ranks}"))["epochs"]] == [
        (901, "complete")
    ] * 2


def test_a_batch_may_be_smaller_than_the_world(results):
    assert results[3]["tiny"]["train"]["rows"] == 10 and np.isfinite(results[3]["tiny"]["valid"]["logloss"])


@pytest.mark.parametrize("head", RANKERS)
def test_every_head_trains_on_two_ranks(results, head):
    metrics = results[2][head]
    assert metrics["train"]["steps"] == 15 and metrics["valid"]["tasks"]["clicked"]["auc"] > 0.8
    assert all(0 < metrics["valid"]["tasks"][task]["logloss"] < 2 for task in ("clicked", "bought"))


def test_two_nodes_over_loopback(folder):
    port = free_port()
    out = folder / "nodes"
    job = ["-m", "jagline.trainer", "train", *SMALL, "train.epochs=2", "data.window_rows=200", "data.ignore=[bought]"]
    job += ["--data", folder / "train.parquet", "--label", "clicked", "--out", out]
    # Other tests fork torchrun and its ranks. Here each starts afresh, and imports all that it needs.
    commands = [torchrun_command(1, "--nnodes", 2, "--node-rank", node, *job, port=port) for node in (0, 1)]
    nodes = [start(command, forked=False) for command in commands]
    first, second = map(finish, nodes)
    assert "Validation: AUC" in first.stdout and not second.stdout
    assert RunFolder(out).metrics()["train"] | {"rows": 1802, "world_size": 2} == RunFolder(out).metrics()["train"]
    assert audit(RunFolder(out))["ok"]
