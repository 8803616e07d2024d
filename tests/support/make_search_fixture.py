"""Writes a search of `tune`. Run it once per format of a search, and never again.

PYTHONPATH=tests python -m support.make_search_fixture
"""

import json
import os
from pathlib import Path

import pyarrow.parquet as pq

from jagline.trainer import tune

from support import FIXTURES, click_rows

SEARCH = {
    "overrides": ["train.epochs=1", "train.tensorboard=false", "model.name=mlp", "model.hidden=[4]", "embedding.dim=4"],
    "data": "train.parquet",
    "valid": "valid.parquet",
    "label": "clicked",
    "space": {"train.optimizer.lr": {"low": 1e-3, "high": 0.1, "log": True}},
    "out": "search",
}

if __name__ == "__main__":
    from jagline.trainer.tuning.study import FORMAT

    out = FIXTURES / f"search_format_{FORMAT}"
    out.mkdir()
    os.chdir(out)  # so that the runs name no absolute path
    for seed, name in enumerate(("train", "valid")):
        pq.write_table(click_rows(200, seed).select(["user_id", "price", "clicked"]), f"{name}.parquet")
    Path("result.json").write_text(json.dumps(tune(**SEARCH, trials=3)) + "\n")
    for path in [*out.rglob(".lock"), out / "search" / "trials.png"]:
        path.unlink()
