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
from statistics import median

import jobs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import REPEATS, Result, ratios, scaled

_COMMANDS = ("train", "predict", "export", "inspect")
_SMALL = {"row groups": 500, "files": 200, "columns": 400}
_PART_ROWS = 16
_WIDE_ROWS = 2000
_NARROW_COLUMNS = 8


def _rows(rows: int, columns: int) -> pa.Table:
    """Three columns in four are numbers, and the rest are text IDs."""
    rng = np.random.default_rng(0)
    values = (
        rng.normal(size=rows) if n % 4 else np.char.add("v", rng.integers(9, size=rows).astype(str))
        for n in range(columns)
    )
    return pa.table({"label": rng.integers(2, size=rows), **{f"c{n}": column for n, column in enumerate(values)}})


def _write(folder: Path, what: str, count: int) -> Path:
    (data := folder / "data").mkdir(parents=True)
    rows = _rows(_WIDE_ROWS, count) if what == "columns" else _rows(count * _PART_ROWS, _NARROW_COLUMNS)
    if what == "files":
        for number in range(count):
            pq.write_table(rows.slice(number * _PART_ROWS, _PART_ROWS), data / f"{number}.parquet")
    else:
        pq.write_table(rows, data / "rows.parquet", row_group_size=_PART_ROWS if what == "row groups" else None)
    return folder


def _costs(folder: Path) -> dict[str, list[float]]:
    shutil.rmtree(folder / "run", ignore_errors=True)
    outputs = {command: jobs.finish(jobs.start([__file__, command, folder]))[0] for command in _COMMANDS}
    return {command: json.loads(output.splitlines()[-1]) for command, output in outputs.items()}


def measure(folder: Path) -> Iterator[Result]:
    for what, count in _SMALL.items():
        sides = [_write(folder / f"{what}-{factor}", what, factor * scaled(count)) for factor in (1, 10)]
        repeats = [[_costs(side) for side in sides] for _ in range(REPEATS)]
        for command in _COMMANDS:
            for place, (figure, unit) in enumerate((("CPU time", "s"), ("peak memory", "GB"))):
                small, large = ([repeat[side][command][place] for repeat in repeats] for side in (0, 1))
                detail = f"{median(large):.2f} and {median(small):.2f} {unit}, from {scaled(count):,} {what}"
                yield Result(f"10x the {what}, {command}, {figure}", ratios(large, small), at_most=12, detail=detail)


def _run(command: str, folder: Path) -> None:
    """Prints the CPU seconds, and the process's peak in GB."""
    from jagline.trainer import export, predict, train
    from jagline.trainer.insight.inspection import inspect

    if command != "inspect":
        import jagline.trainer.training.trainer  # noqa: F401
    run = folder / "run"
    data = folder / "data"
    keys = ["train.epochs=1", "train.batch_size=256"]
    began = time.process_time()
    {
        "train": lambda: train(None, keys, out=run, data=data, label="label"),
        "predict": lambda: predict(run, data, folder / "scores.parquet"),
        "export": lambda: export(run, folder / "bundle"),
        "inspect": lambda: inspect(data, "label"),
    }[command]()
    print(json.dumps([time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9]))


if __name__ == "__main__":
    _run(sys.argv[1], Path(sys.argv[2]))
