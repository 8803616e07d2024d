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
    """Returns one day's rows. Each day, ten users come and ten go, and every item's appeal moves a little."""
    market_rng = np.random.default_rng(0)
    rng = np.random.default_rng([day, seed])
    keenness = market_rng.normal(size=USERS + 10 * DAYS)
    appeal = market_rng.normal(size=ITEMS)
    appeal += 0.3 * market_rng.normal(size=(DAYS, ITEMS))[:day].sum(0)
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
    """Does what a nightly job would. After the first day, it names only the parent and what has changed."""
    rows = clicks(day, ROWS)
    if day == BROKEN_DAY:
        shuffled = np.random.default_rng(0).permutation(rows["clicked"])
        rows = rows.drop_columns("clicked").append_column("clicked", [shuffled])
    data = folder / f"day-{day}.parquet"
    pq.write_table(rows, data)

    keys = [f"publish.to={folder / 'live'}", "train.epochs=3"]
    if day == 1:
        keys.append("publish.every_steps=50")
    else:
        keys.append(f"train.warm_start={folder / f'run-{day - 1}'}")
    if day == NEW_COLUMN_DAY:
        keys.append("features.device.type=id")
    return train(None, keys, data=data, label="clicked", out=folder / f"run-{day}")


def ask(url: str, path: str, rows: list[dict[str, Any]] | None = None) -> tuple[int, Any]:
    """Returns the status and the body of the server's answer, or 0 and None if there was no answer."""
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
    """Keeps sending rows with the first day's columns, and notes every status and every model that it meets."""

    def __init__(self, url: str) -> None:
        super().__init__(daemon=True)
        self.url = url
        self.statuses = Counter[int]()
        self.models = set[str]()
        self.done = threading.Event()

    def run(self) -> None:
        rows = clicks(1, 5).drop_columns("clicked").to_pylist()
        while not self.done.wait(0.02):
            status, _ = ask(self.url, "/predict", rows)
            self.statuses[status] += 1
            self.models.add(served_model(self.url))


def served_model(url: str) -> str:
    _, health = ask(url, "/health")
    return str(health["model"] if health else None)


def newest_published_model(live: Path) -> str:
    newest = max(live.glob("0*"))  # Publications are numbered, as in 00000001-base.
    return json.loads((newest / "bundle.json").read_text())["id"]


def served_auc(url: str, day: int) -> float:
    """Returns the served model's AUC on fresh rows of that day, with their true labels."""
    rows = clicks(day, 2000, seed=1)
    _, answer = ask(url, "/predict", rows.to_pylist())
    scores = np.array(answer["scores"])
    clicked = rows["clicked"].to_numpy() > 0
    return float((scores[clicked, None] > scores[~clicked]).mean())


def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    metrics = retrain(folder, 1)
    serve = [sys.executable, "-m", "jagline.trainer", "serve", str(folder / "live"), "--port=0", "--poll-seconds=0.05"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            client = Client(url)
            client.start()
            for day in range(1, DAYS + 1):
                before = {served_model(url)}
                client.models.clear()
                if day > 1:
                    metrics = retrain(folder, day)
                newest = newest_published_model(folder / "live")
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
