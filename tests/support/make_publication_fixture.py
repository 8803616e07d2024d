"""Writes a retrieval publication: a base and its deltas. Run it once per format of bundles, and never again.

PYTHONPATH=tests python -m support.make_publication_fixture
"""

import json
import tempfile

from jagline.trainer import Recommender, train
from jagline.trainer.bundles.bundle import FORMAT

from support import FIXTURES
from support.retrieval import config, event_log, histories

if __name__ == "__main__":
    out = FIXTURES / f"retrieval_publication_format_{FORMAT}"
    out.mkdir()
    log = event_log(30)
    publish = {"to": str(out / "live"), "every_steps": 2, "hold_back": False}
    job = config(embedding={"dim": 4}, model={"name": "hstu"}, train={"epochs": 1}, publish=publish)
    with tempfile.TemporaryDirectory() as run:
        train(job, events=log, out=run)
    model = Recommender.load(out / "live")
    lists = []
    for history in [[], *list(histories(log).values())[:8]]:
        items, scores = model.recommend(history, top_k=5)
        lists.append({"history": history, "items": list(items), "scores": list(map(float, scores))})
    (out / "lists.json").write_text(json.dumps(lists) + "\n")
    (out / "live" / ".lock").unlink(missing_ok=True)
