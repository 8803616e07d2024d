"""Writes a run with a final pass, and its publication, with their records of rows. Run it once per format.

PYTHONPATH=tests python -m support.make_final_pass_fixture
"""

import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.planning.seen import FORMAT
from jagline.trainer import predict, train

from support import FIXTURES
from support.drift import drifting_rows

KEYS = ["model.name=mlp", "model.hidden=[4]", "embedding.dim=2", "train.epochs=1", "train.tensorboard=false"]
KEYS += ["checkpoint.keep=1", "publish.to=live"]

if __name__ == "__main__":
    (out := FIXTURES / f"final_pass_format_{FORMAT}").mkdir()
    os.chdir(out)  # so that the run names no absolute path
    pq.write_table(pa.concat_tables(drifting_rows(day, 20) for day in range(10)), "rows.parquet")
    metrics = train(None, KEYS, data="rows.parquet", label="y", out="run")
    metrics["publish"]["to"] = "live"
    Path("run/metrics.json").write_text(json.dumps(metrics) + "\n")
    Path("scores.json").write_text(json.dumps(predict("run", "rows.parquet")["score"].to_pylist()) + "\n")
    for lock in out.rglob(".lock"):
        lock.unlink()
