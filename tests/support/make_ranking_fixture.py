"""Writes a log, its prepared rows, and the bundle of a ranker on them. Run it once per format.

PYTHONPATH=tests python -m support.make_ranking_fixture
"""

import json
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from jagline.batches.events.log import EventLog
from jagline.batches.sources.opening import open_source
from jagline.configs.events import EventsConfig
from jagline.configs.prepare import FORMAT
from jagline.trainer import export, prepare, train
from jagline.trainer.serving.scoring.rerank import load_ranker, rerank

from support import FIXTURES
from support.ranking import COLUMNS, event_log

KEYS = ["prepare.negatives=2", "prepare.history=4"]


def reranked_scores(folder, scratch):
    items = [f"00{item}" for item in range(8)]
    table = pa.table({"who": [0, 99], "items": [items] * 2, "scores": [[0.0] * 8] * 2})
    log = EventLog(open_source(folder / "log.parquet"), EventsConfig(**COLUMNS))
    (result,) = rerank([table], load_ranker(folder / "bundle", torch.device("cpu"))[0], log, 8, scratch, weight=1)
    rows = result.to_pylist()
    return {
        f"{row['who']} {item}": score for row in rows for item, score in zip(row["items"], row["scores"], strict=True)
    }


if __name__ == "__main__":
    (out := FIXTURES / f"ranking_format_{FORMAT}").mkdir()
    pq.write_table(event_log(2, events=120).select(list(COLUMNS.values())), out / "log.parquet")
    prepare(None, KEYS, out=out / "rows", events=out / "log.parquet", **COLUMNS)
    with tempfile.TemporaryDirectory() as scratch:
        config = out / "rows" / "config.yaml"
        train(config, ["embedding.dim=2", "model.name=mlp", "model.hidden=[4]", "train.epochs=3"], out=f"{scratch}/run")
        export(f"{scratch}/run", out / "bundle")
        (out / "scores.json").write_text(json.dumps(reranked_scores(out, Path(scratch))) + "\n")
    config.write_text(config.read_text().replace(f"{out}/", ""))  # so that it names no absolute path
