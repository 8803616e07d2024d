"""Writes a run from a frame, whose final pass only added to its label rates. Run it once per format.

PYTHONPATH=tests python -m support.make_tallies_fixture
"""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.trainer import predict, train
from jagline.trainer.runs.folder import FORMAT

from support import FIXTURES

KEYS = ["model.name=mlp", "model.hidden=[4]", "embedding.dim=2", "train.epochs=1", "train.tensorboard=false"]
KEYS += ["checkpoint.keep=1", "train.final_pass=tallies"]

if __name__ == "__main__":
    out = FIXTURES / f"final_tallies_format_{FORMAT}"
    out.mkdir()
    os.chdir(out)  # so that the run names no absolute path
    rng = np.random.default_rng(0)
    shops = rng.integers(0, 20, 200)
    rows = pa.table({"shop_id": shops, "price": rng.random(200), "y": rng.random(200) < shops / 20})
    pq.write_table(rows, "rows.parquet")
    train({"transforms": {"rate": {"type": "label_rate", "of": ["shop_id"]}}}, KEYS, data=rows, label="y", out="run")
    Path("scores.json").write_text(json.dumps(predict("run", rows)["score"].to_pylist()) + "\n")
    for lock in out.rglob(".lock"):
        lock.unlink()
