"""Work grows in step with columns, row groups and files. Calls are counted, since a test must not be timed."""

import cProfile
import pstats

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.trainer import export, predict, train
from jagline.trainer.insight.inspection import inspect

KEYS = ["train.epochs=1", "train.batch_size=256", "train.tensorboard=false", "model.name=mlp", "model.hidden=[4]"]


def calls(folder, what, count):
    """By command and function."""
    rng = np.random.default_rng(0)
    data = folder / "data"
    run = folder / "run"
    data.mkdir(parents=True)
    rows, columns = (40, count) if what == "columns" else (4 * count, 2)
    ids = {f"c{n}": np.char.add("v", rng.integers(3, size=rows).astype(str)) for n in range(columns)}
    table = pa.table({"label": np.arange(rows) % 2, **ids})
    for start in range(0, rows, size := 4 if what == "files" else rows):
        pq.write_table(table[start : start + size], data / f"{start}.parquet", 4 if what == "row groups" else None)
    commands = {
        "train": lambda: train(None, KEYS, out=run, data=data, label="label"),
        "predict": lambda: predict(run, data),
        "export": lambda: export(run, folder / "bundle"),
        "inspect": lambda: inspect(data, "label"),
    }
    counts = {}
    for name, command in commands.items():
        (profile := cProfile.Profile()).runcall(command)
        counts |= {(name, *function): figures[1] for function, figures in pstats.Stats(profile).stats.items()}
    return counts


@pytest.mark.parametrize("what", ["columns", "row groups", "files"])
def test_no_function_is_called_quadratically_often(what, tmp_path):
    small = calls(tmp_path / "small", what, 20)
    large = calls(tmp_path / "large", what, 100)
    assert not {key: count for key, count in large.items() if count > max(2000, 12 * small.get(key, count))}
