"""Ten times the row groups, files or columns, for train, predict, export and inspect. Part of `scale`.

Each figure is the command's own: the imports, which would hide any growth, come before the clock starts.
"""

import json
import resource
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jobs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import REPEATS, Result, compared, scaled

_COMMANDS = ("train", "predict", "export", "inspect")
_SMALL = {"row groups": 500, "files": 200, "columns": 400}
_PART_ROWS = 16
_WIDE_ROWS = 2000
_NARROW_COLUMNS = 8


class _Cost(NamedTuple):
    cpu_seconds: float
    peak_gigabytes: float


def _rows(rows: int, columns: int) -> pa.Table:
    """Returns random rows, in which every fourth column has text IDs and the others have numbers."""
    rng = np.random.default_rng(0)
    table = {"label": rng.integers(2, size=rows)}
    for number in range(columns):
        if number % 4 == 0:
            table[f"c{number}"] = np.char.add("v", rng.integers(9, size=rows).astype(str))
        else:
            table[f"c{number}"] = rng.normal(size=rows)
    return pa.table(table)


def _write(folder: Path, dimension: str, count: int) -> Path:
    """Writes data with `count` row groups, files or columns, as `dimension` says, and returns `folder`."""
    data = folder / "data"
    data.mkdir(parents=True)
    rows = _rows(_WIDE_ROWS, count) if dimension == "columns" else _rows(count * _PART_ROWS, _NARROW_COLUMNS)
    if dimension == "files":
        for number in range(count):
            pq.write_table(rows.slice(number * _PART_ROWS, _PART_ROWS), data / f"{number}.parquet")
    else:
        pq.write_table(rows, data / "rows.parquet", row_group_size=_PART_ROWS if dimension == "row groups" else None)
    return folder


def _costs(folder: Path) -> dict[str, _Cost]:
    """Runs each command on the folder's data, in a process of its own."""
    shutil.rmtree(folder / "run", ignore_errors=True)
    outputs = {command: jobs.finish(jobs.start([__file__, command, folder])).output for command in _COMMANDS}
    return {command: _Cost(*json.loads(output.splitlines()[-1])) for command, output in outputs.items()}


def measure(folder: Path) -> Iterator[Result]:
    for dimension, full_count in _SMALL.items():
        count = scaled(full_count)
        folders = {factor: _write(folder / f"{dimension}-{factor}", dimension, factor * count) for factor in (1, 10)}
        turns = [{factor: _costs(data) for factor, data in folders.items()} for _ in range(REPEATS)]
        baseline = f"from {count:,} {dimension}"
        for command in _COMMANDS:
            title = f"10x the {dimension}, {command}"
            seconds = ([turn[factor][command].cpu_seconds for turn in turns] for factor in (10, 1))
            yield compared(f"{title}, CPU time", *seconds, f"s, {baseline}", 2, at_most=12)
            peaks = ([turn[factor][command].peak_gigabytes for turn in turns] for factor in (10, 1))
            yield compared(f"{title}, peak memory", *peaks, f"GB, {baseline}", 2, at_most=12)


def _run(command: str, folder: Path) -> None:
    """Runs one command in this process, and prints its cost as JSON."""
    from jagline.trainer import export, predict, train
    from jagline.trainer.insight.inspection import inspect

    if command != "inspect":  # The others would import torchrec after the clock has started.
        import jagline.trainer.training.trainer  # noqa: F401
    run = folder / "run"
    data = folder / "data"
    keys = ["train.epochs=1", "train.batch_size=256"]
    calls = {
        "train": lambda: train(None, keys, out=run, data=data, label="label"),
        "predict": lambda: predict(run, data, folder / "scores.parquet"),
        "export": lambda: export(run, folder / "bundle"),
        "inspect": lambda: inspect(data, "label"),
    }
    began = time.process_time()
    calls[command]()
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps(_Cost(time.process_time() - began, peak_bytes / 1e9)))


if __name__ == "__main__":
    _run(sys.argv[1], Path(sys.argv[2]))
