"""Writes a pipeline's run and bundle. Run it once per format of stored sources, and never again.

PYTHONPATH=tests python -m support.make_pipeline_fixture
"""

import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq

from jagline.trainer import export, recommend, train
from jagline.trainer.retrieval.stored import FORMAT

from support import FIXTURES
from support.retrieval import mixed_config, mixed_log

if __name__ == "__main__":
    out = FIXTURES / f"pipeline_format_{FORMAT}"
    out.mkdir()
    os.chdir(out)  # so that the run names no absolute path
    log = mixed_log(250, items=40)[0]
    times = log["when"].to_pylist()
    log = log.append_column("how", [["buy" if time % 3 else "view" for time in times]])
    log = log.append_column("amount", [[1 + time % 4 for time in times]])
    pq.write_table(log, "all.parquet")
    pq.write_table(log[:110], "log.parquet")
    pq.write_table(pa.table({"what": [f"i{n}" for n in range(40)], "kind": [*"abcd" * 10]}), "items.parquet")
    keys = [
        "data.valid_ratio=0",
        "events.type=how",
        "events.target=buy",
        "events.weight=amount",
    ]  # no source is dropped
    train(mixed_config(), keys, events="all.parquet", items="items.parquet", out="run")
    export("run", "bundle")
    lists = {row["who"]: [row["items"], row["scores"]] for row in recommend("run", "log.parquet").to_pylist()}
    (out / "lists.json").write_text(json.dumps(lists) + "\n")
    for folder in ("run/.events", "run/ranker"):
        shutil.rmtree(folder)
    for file in ("run/.lock", "all.parquet", "items.parquet"):
        (out / file).unlink()
