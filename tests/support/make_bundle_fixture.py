"""Writes the bundle of today's format that later versions must open. Run it once per format, and never again.

PYTHONPATH=tests python -m support.make_bundle_fixture
"""

import json
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from jagline.trainer.bundles.bundle import FORMAT
from jagline.trainer.serving import export

from support import TESTS, click_rows
from support.serving import run_scores, train_small

if __name__ == "__main__":
    out = TESTS / "fixtures" / f"bundle_format_{FORMAT}"
    rows = click_rows(12, seed=1)
    with tempfile.TemporaryDirectory() as folder:
        items = Path(folder, "items.parquet")
        pq.write_table(
            click_rows(25).select(["city"]).rename_columns(["maker"]).append_column("item_id", [range(25)]), items
        )
        train_small(Path(folder, "run"), f"data.joins=[{{path: {items}, key: item_id}}]")
        export(Path(folder, "run"), out)
        scores = run_scores(Path(folder, "run"), rows)
    (out / "expected.json").write_text(json.dumps({"rows": rows.to_pylist(), "scores": scores.tolist()}) + "\n")
