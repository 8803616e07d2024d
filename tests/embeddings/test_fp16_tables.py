"""`embedding.dtype=fp16` through training, resuming and export."""

import pytest
import torch

from jagline.embeddings.checkpoint.state import StoredTables
from jagline.trainer import predict, train
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.serving import export

from support import click_rows

KEYS = [
    "embedding.dtype=fp16",
    "embedding.tables.user_id.encoding=dynamic",
    "embedding.tables.city.sharding=data_parallel",
    "train.batch_size=100",
    "train.epochs=2",
    "train.tensorboard=false",
    "data.valid_ratio=0",
]


@pytest.mark.parametrize("optimizer", ["adagrad", "adam"])
@pytest.mark.slow
def test_fp16_tables_learn_resume_exactly_and_export(optimizer, tmp_path):
    rows = click_rows(1500).drop_columns("bought")
    keys = [*KEYS, f"embedding.optimizer.name={optimizer}"]

    def run(name, *more):
        return train(None, [*keys, *more], data=rows, test=rows, label="clicked", out=tmp_path / name)["test"]

    full = run("fp32", "embedding.dtype=fp32")
    half = run("whole")
    assert half["auc"] > 0.8 and half["logloss"] == pytest.approx(full["logloss"], abs=0.005)
    run("resumed", "train.max_steps=7")
    run("resumed")
    assert predict(tmp_path / "resumed", rows).equals(predict(tmp_path / "whole", rows))

    stored = StoredTables(RunFolder(tmp_path / "whole").latest().rank_folders)
    for name in ("user_id", "item_id", "tags", "city"):  # dynamic, in a sequence, pooled, and data-parallel
        tensors = next(stored.shards(name)).tensors
        assert tensors["weight"].dtype == (torch.float32 if name == "city" else torch.float16)
        assert tensors["squares" if optimizer == "adagrad" else "variance"].dtype == torch.float32
    assert export(tmp_path / "whole", tmp_path / "bundle", data=rows)["largest_gap"] < 1e-5
