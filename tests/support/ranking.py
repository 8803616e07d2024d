"""Small logs, and what a ranking row must say of them, by a plain loop."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

COLUMNS = {"user": "who", "item": "what", "time": "when"}


def event_log(seed, events=240, users=14, items=18, moments=40):
    """Unsorted, with ties, repeats and null labels. The seed also picks the types of the IDs and times."""
    rng = np.random.default_rng(seed)
    who = rng.integers(0, users, events)
    what = rng.zipf(1.3, events) % items
    when = rng.integers(0, moments, events)
    times = [pa.array(when - 5), pa.array(when / 4), pa.array(when * 3600 + 1_700_000_000, pa.timestamp("s"))]
    return pa.table(
        {
            "who": [f"user '{user}" for user in who] if seed % 2 else who - 3,
            "what": what + 2**60 if seed % 4 == 1 else [f"00{item}" for item in what],
            "when": times[seed % 3],
            "clicked": pa.array(rng.random(events) < 0.2 + 0.5 * (what % 2), mask=rng.random(events) < 0.1),
            "device": [f"device {user % 3}" for user in who],
            "shelf": what % 5,
        }
    )


def prepared(folder):
    """Every row, with its split."""
    splits = [split for split in ("train", "valid", "test") if (folder / split).exists()]
    return [row | {"split": split} for split in splits for row in pq.read_table(folder / split).to_pylist()]


def check_row(row, log, length, label=None):

    def age(event):
        gap = row["when"] - event["when"]
        return gap.total_seconds() if hasattr(gap, "total_seconds") else gap

    def rate(events):
        labels = [event[label] for event in events if event[label] is not None]
        return sum(labels) / len(labels) if labels else None

    earlier = sorted((event for event in log if event["when"] < row["when"]), key=lambda event: event["when"])
    user = [event for event in earlier if event["who"] == row["who"]]
    item = [event for event in earlier if event["what"] == row["what"]]
    pair = [event for event in user if event["what"] == row["what"]]
    expected = {"item_recency_10": age(item[-10]) if len(item) >= 10 else None}
    for name, events in (("user", user), ("item", item), ("user_item", pair)):
        expected |= {f"{name}_count": len(events), f"{name}_recency": age(events[-1]) if events else None}
    if label:
        expected |= {"user_label_rate": rate(user), "item_label_rate": rate(item)}
        last = [event[label] for event in pair if event["when"] == pair[-1]["when"]]
        assert row["user_item_label"] in (last or [None])
    for name, value in expected.items():
        assert row[name] == (None if value is None else pytest.approx(value, rel=1e-6, abs=1e-5)), name
    assert row["history_age"] == pytest.approx([age(event) for event in user[-length:]], rel=1e-6, abs=1e-5)
    labels = row["history_label"] if label else [None] * len(row["history_age"])
    for entry in zip(row["history_item"], row["history_age"], labels, strict=True):  # ties may come in any order
        same = (e for e in user if (e["what"], label and e[label]) == entry[::2] and abs(age(e) - entry[1]) < 1e-2)
        user.remove(next(same))
