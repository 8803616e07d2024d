"""Retrains on five days of made-up, drifting clicks while a server follows and a client never stops asking.

    python examples/daily_retraining.py FOLDER

Day 3's labels are shuffled, and day 4 brings a new column, which the client does not send. Prints one JSON line a day.
"""

import http.client
import json
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.trainer import train

DAYS = 5
BROKEN_DAY = 3
NEW_COLUMN_DAY = 4
ROWS = 4000
USERS = 100
ITEMS = 40


def clicks(day: int, rows: int, seed: int = 0) -> pa.Table:
    """Each day, ten users come and ten go, and every item's appeal moves a little."""
    world = np.random.default_rng(0)
    rng = np.random.default_rng([day, seed])
    keenness = world.normal(size=USERS + 10 * DAYS)
    appeal = world.normal(size=ITEMS)
    appeal += 0.3 * world.normal(size=(DAYS, ITEMS))[:day].sum(0)
    user = rng.integers(USERS, size=rows) + 10 * day
    item = rng.integers(ITEMS, size=rows)
    price = rng.normal(size=rows)
    on_phone = rng.random(rows) < 0.5
    logit = 1.5 * (keenness[user] + appeal[item]) - price + 2 * on_phone - 1
    columns = {"user": [f"u{n}" for n in user], "item": [f"i{n}" for n in item], "price": price}
    if day >= NEW_COLUMN_DAY:
        columns["device"] = np.where(on_phone, "phone", "desk")
    return pa.table(columns | {"clicked": (rng.random(rows) < 1 / (1 + np.exp(-logit))).astype(np.int8)})


def retrain(folder: Path, day: int) -> dict[str, Any]:
    """What a nightly job would run. After the first day, it names only the parent and what has changed."""
    rows = clicks(day, ROWS)
    if day == BROKEN_DAY:
        rows = rows.drop_columns("clicked").append_column(
            "clicked", [np.random.default_rng(0).permutation(rows["clicked"])]
        )
    pq.write_table(rows, data := folder / f"day-{day}.parquet")
    keys = [f"publish.to={folder / 'live'}", "train.epochs=3"]
    keys += [f"train.warm_start={folder / f'run-{day - 1}'}"] if day > 1 else ["publish.every_steps=50"]
    keys += ["features.device.type=id"] * (day == NEW_COLUMN_DAY)
    return train(None, keys, data=data, label="clicked", out=folder / f"run-{day}")


def ask(url: str, path: str, rows: list[dict[str, Any]] | None = None) -> tuple[int, Any]:
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    try:
        connection.request("POST" if rows else "GET", path, rows and json.dumps({"rows": rows}))
        response = connection.getresponse()
        return response.status, json.load(response)
    except (OSError, http.client.HTTPException):
        return 0, None
    finally:
        connection.close()


class Client(threading.Thread):
    """Sends the first day's columns, and notes every status and every model that it meets."""

    def __init__(self, url: str) -> None:
        super().__init__(daemon=True)
        self.url = url
        self.statuses = Counter[int]()
        self.models = set[str]()
        self.done = threading.Event()

    def run(self) -> None:
        rows = clicks(1, 5).drop_columns("clicked").to_pylist()
        while not self.done.wait(0.02):
            self.statuses[ask(self.url, "/predict", rows)[0]] += 1
            self.models.add(served_model(self.url))


def served_model(url: str) -> str:
    return str((ask(url, "/health")[1] or {}).get("model"))


def served_auc(url: str, day: int) -> float:
    """On fresh rows of that day, with their true labels."""
    rows = clicks(day, 2000, seed=1)
    scores = np.array(ask(url, "/predict", rows.to_pylist())[1]["scores"])
    clicked = rows["clicked"].to_numpy() > 0
    return float((scores[clicked, None] > scores[~clicked]).mean())


def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    metrics = retrain(folder, 1)
    serve = [sys.executable, "-m", "jagline.trainer", "serve", str(folder / "live"), "--port=0", "--poll-seconds=0.05"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            (client := Client(url)).start()
            for day in range(1, DAYS + 1):
                before = {served_model(url)}
                client.models.clear()
                metrics = retrain(folder, day) if day > 1 else metrics
                newest = json.loads((max((folder / "live").glob("0*")) / "bundle.json").read_text())["id"]
                while served_model(url) != newest and server.poll() is None:
                    time.sleep(0.05)
                statuses = client.statuses.copy()
                report = {
                    "day": day,
                    "kept_parent": metrics.get("parent", {}).get("kept"),
                    "held_back": metrics["publish"]["final_held_back"],
                    "new_models_served": len({newest, *client.models.copy()} - before),
                    "served_auc": round(served_auc(url, day), 3),
                    "requests": statuses.total(),
                    "failed": statuses.total() - statuses[200],
                }
                print(json.dumps(report), flush=True)
            client.done.set()
            client.join()
        finally:
            server.terminate()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
