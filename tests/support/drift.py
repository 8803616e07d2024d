"""Days of rows from a world that drifts: items come and go, and their appeal wanders."""

import numpy as np
import pyarrow as pa

DAY = 86_400
SMALL = ["model.name=mlp", "model.hidden=[16]", "train.tensorboard=false", "train.optimizer.lr=0.01"]
SMALL += ["train.batch_size=256", "train.epochs=3", "embedding.dim=4", "embedding.optimizer.lr=0.2"]


def drifting_rows(day, rows=600, seed=0):
    """Each day brings 3 of its 24 items. Another `seed` gives other rows of the same day."""
    appeal = 1.2 * np.random.default_rng(0).normal(size=200) + 0.25 * np.random.default_rng(1).normal(
        size=(day + 1, 200)
    ).sum(0)
    rng = np.random.default_rng([day, seed])
    item = 3 * day + rng.integers(0, 24, rows)
    x = rng.normal(size=rows)
    seconds = 1_700_006_400 + day * DAY + np.sort(rng.integers(0, DAY, rows))
    return pa.table(
        {
            "at": pa.array(seconds, pa.timestamp("s")),
            "item": [f"i{n}" for n in item],
            "x": x,
            "y": (appeal[item] + x + rng.logistic(size=rows) > 0).astype(int),
        }
    )


def relabelled(rows, change):
    return rows.set_column(rows.column_names.index("y"), "y", pa.array(change(rows["y"].to_numpy())))
