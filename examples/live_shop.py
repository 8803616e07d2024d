"""From a made-up shop's log to a live service, and on to the next day's model from the events that it collected.

    python examples/live_shop.py FOLDER [USERS]

The log's last tenth plays the live day, on which a new product is launched. Prints one JSON line a step.
"""

import http.client
import json
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
from shop_log import USERS, shop

from jagline.trainer import dump, train

COLUMNS = {"user": "user_id", "item": "item_id", "time": "time"}
RULES = {"where": {"in_stock": True}, "max_per": {"category": 3}}
LAUNCHED = {"item_id": "sku-new", "category": "aisle-0", "title": "light red tent", "price": 19.99, "in_stock": True}
EVENTS_PER_POST = 100
VISITOR = 10**6  # a user who is not in the log


def ask(address: str, path: str, body: dict[str, Any] | None = None) -> Any:
    with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request("GET" if body is None else "POST", path, body and json.dumps(body, default=str))
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(response.read().decode())
        return json.load(response)


def say(step: str, **facts: Any) -> None:
    print(json.dumps({"step": step, **facts}), flush=True)


def live_day(address: str, events: pa.Table) -> None:
    """Acts out a day.

    A new visitor looks at tents, one sells out, a new one is launched, and the others go on shopping.
    """
    rows = events.to_pylist()
    visitor = {"user_id": VISITOR, "top_k": 5, "reasons": True, **RULES}
    say("a new visitor", **ask(address, "/recommend", visitor))
    seen = [{"user_id": visitor["user_id"], "item_id": item, "time": rows[0]["time"]} for item in ("sku-0", "sku-1")]
    ask(address, "/events", {"rows": seen})
    answer = ask(address, "/recommend", visitor)
    say("after two tents", **answer)
    ask(address, "/items", {"rows": [{"item_id": answer["items"][0], "in_stock": False}, LAUNCHED]})
    say("after the first has sold out", **ask(address, "/recommend", visitor))
    say("like the new tent", **ask(address, "/similar", {"item": LAUNCHED["item_id"], "top_k": 5}))
    # Those who buy the best-selling tents today take the new one too.
    best_sellers = {f"sku-{n}" for n in range(9)}
    rows += [row | {"item_id": LAUNCHED["item_id"]} for row in rows if row["item_id"] in best_sellers]
    posts = [rows[start : start + EVENTS_PER_POST] for start in range(0, len(rows), EVENTS_PER_POST)]
    say("the day's events", added=len(seen) + sum(ask(address, "/events", {"rows": post})["added"] for post in posts))


def main(folder: Path, users: int = USERS, *keys: str) -> None:
    """Trains, serves a day and trains again. `keys` are more config keys for both trainings."""
    log, items = shop(users=users)
    logged_events = len(log) * 9 // 10
    folder.mkdir(parents=True)
    pq.write_table(log[:logged_events], folder / "log.parquet")
    live = folder / "live"
    settings = [f"publish.to={live}", *keys]
    train(None, settings, events=folder / "log.parquet", items=items, out=folder / "monday", **COLUMNS)

    jagline = [sys.executable, "-m", "jagline.trainer"]
    command = [*jagline, "serve", live, "--events", folder / "log.parquet", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = urlsplit(server.stdout.readline().split()[-1]).netloc
            first_model = ask(address, "/health")["model"]
            live_day(address, log[logged_events:])

            collected = {"events": folder / "collected.parquet", "items": folder / "items-now.parquet"}
            say("written out", logged=logged_events, **dump(live, **collected))
            metrics = train(None, settings, out=folder / "tuesday", **collected, **COLUMNS)
            if metrics["publish"]["final_held_back"]:
                sys.exit(f"The next model was held back: {metrics['publish']['final_held_back']}")
            while ask(address, "/health")["model"] == first_model:
                time.sleep(0.1)
            request = {"user_id": VISITOR, "reasons": True, "allowed": [LAUNCHED["item_id"]]}
            say("the new tent on the next day", **ask(address, "/recommend", request))
        finally:
            server.terminate()


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
