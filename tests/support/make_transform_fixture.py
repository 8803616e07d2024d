"""Writes a run and a bundle with transforms, a trend, averaged weights and a calibration. Run it once per format.

PYTHONPATH=tests python -m support.make_transform_fixture
"""

import json
import os
import shutil

import pyarrow.parquet as pq

from jagline.batches.features.transforms.tally import FORMAT
from jagline.trainer import export, predict, train

from support import FIXTURES, click_rows

CONFIG = {
    "data": {"valid_ratio": 0.6},
    "tasks": {"clicked": {"negative_rate": 0.5}},
    "transforms": {
        "pair": {"type": "cross", "of": ["item_id", "city"]},
        "seen": {"type": "count", "of": "item_id"},
        "rate": {"type": "label_rate", "of": ["item_id", "city"]},
    },
    "embedding": {"dim": 2, "init_range": [-0.5, 0.5]},
    "model": {"name": "mlp", "hidden": [4]},
    "train": {"epochs": 1, "batch_size": 8, "average_steps": 8, "tensorboard": False},
}

if __name__ == "__main__":
    (out := FIXTURES / f"transform_format_{FORMAT}").mkdir()
    os.chdir(out)  # so that the run names no absolute path
    pq.write_table(click_rows(200).select(["item_id", "city", "timestamp", "clicked"]), "rows.parquet")
    train(CONFIG, data="rows.parquet", out="run")
    export("run", "bundle")
    (out / "scores.json").write_text(json.dumps(predict("run", "rows.parquet")["score"].to_pylist()) + "\n")
    shutil.rmtree("run/receipts")
    (out / "run" / ".lock").unlink()
