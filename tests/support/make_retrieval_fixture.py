"""Writes a retrieval run and its bundle. Run it once per format of the catalogue, and never again.

PYTHONPATH=tests python -m support.make_retrieval_fixture
"""

import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.events.catalogue import FORMAT
from jagline.trainer import export, recommend, train

from support import FIXTURES
from support.retrieval import ITEMS, config, event_log

if __name__ == "__main__":
    (out := FIXTURES / f"retrieval_format_{FORMAT}").mkdir()
    os.chdir(out)  # so that the run names no absolute path
    pq.write_table(event_log(12), "log.parquet")
    pq.write_table(pa.table({"what": [f"i{n}" for n in range(ITEMS + 2)], "kind": ["a", "b"] * 21}), "items.parquet")
    job = config(embedding={"dim": 4}, events={"user_features": ["region"]}, train={"epochs": 1})
    train(job, events="log.parquet", items="items.parquet", out="run")
    export("run", "bundle")
    lists = {row["who"]: [row["items"], row["scores"]] for row in recommend("run", "log.parquet").to_pylist()}
    (out / "lists.json").write_text(json.dumps(lists) + "\n")
    for folder in ("receipts", ".events"):
        shutil.rmtree(f"run/{folder}")
    (out / "run" / ".lock").unlink()
