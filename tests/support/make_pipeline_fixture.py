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
    numbers = range(44)  # the last four have no event
    titles = [f"the {['red', 'green', 'blue'][n % 3]} mug of series {n // 4} in size {n}" for n in numbers]
    items = {"what": [f"i{n}" for n in numbers], "kind": [*"abcd" * 11], "title": titles}
    pq.write_table(pa.table(items), "items.parquet")
    # Without validation, no source is dropped.
    keys = ["data.valid_ratio=0", "events.type=how", "events.target=buy", "events.weight=amount"]
    keys.append("features.title.type=text")
    train(mixed_config(), keys, events="all.parquet", items="items.parquet", out="run")
    export("run", "bundle")
    lists = {row["who"]: [row["items"], row["scores"]] for row in recommend("run", "log.parquet", 44).to_pylist()}
    (out / "lists.json").write_text(json.dumps(lists) + "\n")
    for folder in ("run/.events", "run/ranker", "run/new_item_ranker"):
        shutil.rmtree(folder, ignore_errors=True)
    for file in ("run/.lock", "all.parquet", "items.parquet"):
        (out / file).unlink()
