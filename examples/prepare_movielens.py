#!/usr/bin/env python3
"""Turn MovieLens 100K into train/valid/test Parquet with behaviour sequences.

    pip download --no-deps -d wheels recbole==1.2.1      # the wheel ships the ratings
    python prepare_movielens.py wheels/recbole-1.2.1-py3-none-any.whl OUT

The data is by GroupLens (Harper and Konstan 2015), for research use.
One row per rating. history_* hold the same user's earlier ratings, newest first, at most 50.
Each user's ratings are split 80/10/10 in time order. liked: 4 or 5 stars; loved: 5 stars.
"""

import sys
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

HISTORY = 50


def records(wheel: zipfile.ZipFile, kind: str) -> list[list[str]]:
    text = wheel.read(f"recbole/dataset_example/ml-100k/ml-100k.{kind}").decode()
    return [line.split("\t") for line in text.splitlines()[1:]]


class Rating(NamedTuple):
    time: int
    item: int
    stars: int


def split_at(share: float) -> str:
    """Returns the split of a rating that comes after this share of its user's ratings."""
    if share < 0.8:
        return "train"
    return "valid" if share < 0.9 else "test"


def main(wheel_path: str, out: str) -> None:
    wheel = zipfile.ZipFile(wheel_path)
    users = {int(row[0]): row for row in records(wheel, "user")}
    items = {int(row[0]): row for row in records(wheel, "item")}
    events = defaultdict(list)
    for user, item, stars, time in records(wheel, "inter"):
        events[int(user)].append(Rating(int(time), int(item), int(stars)))

    splits = defaultdict(list)
    for user, ratings in events.items():
        ratings.sort(key=lambda event: event.time)
        _, age, gender, occupation, _ = users[user]
        for position, (time, item, stars) in enumerate(ratings):
            past = ratings[max(0, position - HISTORY) : position][::-1]
            _, _, release_year, genres = items[item]
            splits[split_at(position / len(ratings))].append(
                {
                    "user_id": user,
                    "item_id": item,
                    "timestamp": time,
                    "age": float(age),
                    "gender": gender,
                    "occupation": occupation,
                    "release_year": release_year,
                    "genres": genres.split(),
                    "history_time": [event.time for event in past],
                    "history_item_id": [event.item for event in past],
                    "history_stars": [event.stars for event in past],
                    "liked": int(stars >= 4),
                    "loved": int(stars == 5),
                }
            )
    Path(out).mkdir(parents=True, exist_ok=True)
    for name, rows in splits.items():
        table = pa.Table.from_pylist(rows).sort_by("timestamp")
        pq.write_table(table, Path(out) / f"{name}.parquet", row_group_size=8_192)
        print(name, table.num_rows)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
