"""Writes a bundle with a background, and some rows with their explanations. Run it once per format.

PYTHONPATH=tests python -m support.make_background_fixture
"""

import json
import tempfile

from jagline.trainer import explain, export
from jagline.trainer.explanation.background import FORMAT

from support import FIXTURES, click_rows
from support.serving import train_small

if __name__ == "__main__":
    folder = FIXTURES / f"background_format_{FORMAT}"
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        train_small(f"{scratch}/run", "data.ignore=bought", label="clicked")
        export(f"{scratch}/run", folder / "bundle")
    rows = click_rows(4, seed=1).to_pylist()
    explanations = explain(folder / "bundle", rows).to_pylist()
    (folder / "explanations.json").write_text(json.dumps({"rows": rows, "explanations": explanations}))
