"""Loading PCVR data, in CPU time: `PCVRParquetDataset`, and the trainer's loader, which also finds distinct IDs."""

import os
from pathlib import Path
from statistics import median
from typing import Any

import jobs
from common import Result, interleaved, ratios, scaled
from feeding import Loader, decoded, timer
from padded import MAX_LENGTHS, padded_batches

BATCH = 256


def pcvr_loader(folder: Path, *keys: str) -> Loader:
    return Loader(folder, *(f"sequences.{name}.max_length={length}" for name, length in MAX_LENGTHS.items()), *keys)


def _times(folder: Path, rows: int, length_scale: float) -> dict[str, list[float]]:
    """Returns the CPU seconds of each loader's first and later passes, and of the two baselines."""
    data = jobs.pcvr_folder(folder, rows, length_scale)
    loader = pcvr_loader(data, f"train.batch_size={BATCH}")
    from jagline.batches import PCVRParquetDataset

    dataset = None

    def new_dataset() -> Any:
        nonlocal dataset
        dataset = PCVRParquetDataset(data, data / "schema.json", BATCH, MAX_LENGTHS)
        return dataset

    sides = {
        "decode": lambda: decoded(data),
        "padded": lambda: padded_batches(data, BATCH),
        "dataset first": new_dataset,
        "dataset later": lambda: dataset,
        "trainer first": lambda: loader.batches(0),
        "trainer later": lambda: loader.batches(1),
    }
    # An untimed pass loads the kernels, so that no side pays for that.
    for side in sides.values():
        timer(side)()
    return interleaved({name: timer(side) for name, side in sides.items()})


def measure(folder: Path) -> list[Result]:
    os.environ.setdefault("JAGLINE_KERNELS", "numba")  # Any long job would choose the kernels.
    rows = {"full lengths": scaled(6000), "length scale 0.05": scaled(20_000)}
    length_scales = {"full lengths": 1.0, "length scale 0.05": 0.05}
    times = {name: _times(folder, rows[name], length_scale) for name, length_scale in length_scales.items()}

    def result(title: str, data: str, top: str, bottom: str, **target: Any) -> Result:
        detail = " and ".join(f"{rows[data] / median(times[data][side]):,.0f}" for side in (top, bottom))
        values = ratios(times[data][top], times[data][bottom])
        return Result(f"{title}, {data}", values, detail=f"{detail} rows per CPU-second", **target)

    results = []
    for side, name, goal in (("dataset", "`PCVRParquetDataset`", 10), ("trainer", "The trainer's PCVR loader", 8)):
        first = f"{side} first"
        later = f"{side} later"
        results += [
            result(f"{name}, first pass, time against decoding", "full lengths", first, "decode", at_most=1.3),
            result(f"{name}, first pass, speed against padding", "length scale 0.05", "padded", first, at_least=4),
            *(
                result(f"{name}, later epochs, speed against padding", data, "padded", later, at_least=goal)
                for data in rows
            ),
        ]
    return results
