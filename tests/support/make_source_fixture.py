"""Writes a counted source's run and bundle. Run it once per format of stored sources, and never again.

PYTHONPATH=tests python -m support.make_source_fixture
"""

import json
import os
import shutil

import pyarrow.parquet as pq

from jagline.trainer import export, recommend, train
from jagline.trainer.retrieval.candidates.stored import FORMAT

from support import FIXTURES
from support.retrieval import ROLES, basket_log

if __name__ == "__main__":
    out = FIXTURES / f"source_format_{FORMAT}"
    out.mkdir()
    os.chdir(out)  # so that the run names no absolute path
    pq.write_table(basket_log(12), "log.parquet")
    train({"model": {"name": "item_knn"}}, events="log.parquet", out="run", **ROLES)
    export("run", "bundle")
    lists = {row["who"]: [row["items"], row["scores"]] for row in recommend("run", "log.parquet").to_pylist()}
    (out / "lists.json").write_text(json.dumps(lists) + "\n")
    shutil.rmtree("run/.events")
    (out / "run" / ".lock").unlink()
