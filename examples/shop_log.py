"""Writes a made-up shop's log, and its items: python examples/shop_log.py [FOLDER]

Shoppers stay in a category for a while, and often buy what goes with their last purchase.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

USERS = 3000
CATEGORIES = 20
ITEMS_PER_CATEGORY = 50
MOST_EVENTS = 30
START = np.datetime64("2025-01-01T00:00:00")
GOODS = ["tent", "kettle", "lamp", "guitar", "bicycle", "backpack", "teapot", "blanket", "camera", "hammer"]
GOODS += ["sandal", "mirror", "kayak", "puzzle", "saucepan", "helmet", "notebook", "umbrella", "candle", "scarf"]
SIZES = ["small", "large", "light", "sturdy", "folding", "classic"]
COLOURS = ["red", "green", "blue", "black", "white", "yellow", "grey"]


def shop(seed: int = 0, users: int = USERS) -> tuple[pa.Table, pa.Table]:
    """Returns the log and the item table."""
    random = np.random.default_rng(seed)
    items = CATEGORIES * ITEMS_PER_CATEGORY
    accessories = random.integers(0, items, (items, 3))
    bought = [random.integers(0, items, users)]
    for _ in range(MOST_EVENTS - 1):
        last = bought[-1]
        # Four times in ten a shopper buys an accessory, five times a popular item of the same category, and once a
        # popular item of any category.
        draw = random.random(users)
        category = np.where(draw < 0.9, last // ITEMS_PER_CATEGORY, random.integers(0, CATEGORIES, users))
        popular = category * ITEMS_PER_CATEGORY + (ITEMS_PER_CATEGORY * random.random(users) ** 2).astype(int)
        bought.append(np.where(draw < 0.4, accessories[last, random.integers(0, 3, users)], popular))
    seconds = random.integers(60, 86400 * 7, (MOST_EVENTS, users)).cumsum(0)
    history_lengths = 2 + random.geometric(0.12, users)
    positions, buyers = np.nonzero(np.arange(MOST_EVENTS)[:, None] < history_lengths)
    names = np.char.add("sku-", np.arange(items).astype(str))
    log = {
        "user_id": buyers,
        "item_id": names[np.stack(bought)[positions, buyers]],
        "time": START + seconds[positions, buyers],
    }
    aisles = np.arange(items) // ITEMS_PER_CATEGORY
    table = {
        "item_id": names,
        "category": np.char.add("aisle-", aisles.astype(str)),
        "title": [f"{random.choice(SIZES)} {random.choice(COLOURS)} {GOODS[aisle]}" for aisle in aisles],
        "price": np.ceil(random.lognormal(3, 0.7, items)) - 0.01,
        "in_stock": random.random(items) < 0.9,
    }
    return pa.table(log).sort_by("time"), pa.table(table)


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in zip(("log", "items"), shop(), strict=True):
        path = folder / f"{name}.parquet"
        pq.write_table(table, path)
        print(f"Wrote {path}: {len(table):,} rows")
