"""Loading PCVR data, in CPU time: `PCVRParquetDataset`, and the trainer's loader, which also finds distinct IDs."""

import time
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

import jobs
import pyarrow.parquet as pq
import torch
from common import Result, interleaved, ratios, scaled
from padded import MAX_LENGTHS, padded_batches

from jagline.trainer.runtime.environment import import_torchrec

BATCH = 256


class Loader:
    """What `jagline train` puts between the files and the pipeline."""

    def __init__(self, folder: Path, *keys: str) -> None:
        import_torchrec()
        from jagline.batches.features.encoder import Encoder
        from jagline.batches.planning.plan import DataPlan
        from jagline.batches.planning.splits import Selection
        from jagline.batches.schema.fit import fit
        from jagline.batches.sources.opening import open_source
        from jagline.configs import load_config

        lengths = [f"sequences.{name}.max_length={length}" for name, length in MAX_LENGTHS.items()]
        source = open_source(folder)
        fitted = fit(source, load_config(None, [f"data.train={folder}", "data.valid_ratio=0", *lengths, *keys]))
        self.encoder, self.config = Encoder(fitted.config, fitted.statistics), fitted.config
        self._plan = DataPlan(Selection.everything(source), fitted.config.data.window_rows or 1, shuffle=True)

    def batches(self, epoch: int, device: str = "cpu") -> Iterable[Any]:
        from jagline.batches.loading.loader import assignment_for, load_steps
        from jagline.batches.loading.training_batch import BatchMaker
        from jagline.batches.loading.windows import WindowReader

        if epoch == 0:
            self._reader = WindowReader(self._plan, self.encoder, True, True, self.config.data.cache)
            self._maker = BatchMaker(self.encoder.layout, torch.device(device))
        deal = assignment_for(self._plan, [(0, self._plan.rows)], self.config.train.batch_size or 1, 1)
        steps = load_steps(self._reader, epoch, deal, 0, count_tokens=True)
        with closing(self._maker.prefetched(steps, self.config.data.prefetch)) as batches:
            yield from batches


def decoded(folder: Path) -> Iterable[Any]:
    for path in sorted(folder.glob("*.parquet")):
        yield from pq.ParquetFile(path).iter_batches(use_threads=False)


def cpu_seconds(items: Callable[[], Iterable[Any]]) -> Callable[[], float]:
    def run() -> float:
        batches = items()
        began = time.process_time()
        for _ in batches:
            pass
        return time.process_time() - began

    return run


def _times(folder: Path, rows: int, length_scale: float) -> dict[str, list[float]]:
    data = jobs.pcvr_folder(folder, rows, length_scale)
    loader = Loader(data, f"train.batch_size={BATCH}")
    from jagline.batches import PCVRParquetDataset

    datasets: list[Any] = []

    def new_dataset() -> Any:
        datasets[:] = [PCVRParquetDataset(data, data / "schema.json", BATCH, MAX_LENGTHS)]
        return datasets[0]

    sides = {
        "decode": lambda: decoded(data),
        "padded": lambda: padded_batches(data, BATCH),
        "dataset first": new_dataset,
        "dataset later": lambda: datasets[0],
        "trainer first": lambda: loader.batches(0),
        "trainer later": lambda: loader.batches(1),
    }
    return interleaved({name: cpu_seconds(side) for name, side in sides.items()})


def measure(folder: Path) -> list[Result]:
    rows = {"full lengths": scaled(6000), "length scale 0.05": scaled(20_000)}
    times = {name: _times(folder, count, scale) for (name, count), scale in zip(rows.items(), (1.0, 0.05), strict=True)}

    def result(title: str, data: str, top: str, bottom: str, **target: Any) -> Result:
        detail = " and ".join(f"{rows[data] / median(times[data][side]):,.0f}" for side in (top, bottom))
        values = ratios(times[data][top], times[data][bottom])
        return Result(f"{title}, {data}", values, detail=f"{detail} rows per CPU-second", **target)

    results = []
    for side, name in (("dataset", "`PCVRParquetDataset`"), ("trainer", "The trainer's PCVR loader")):
        first, later = f"{side} first", f"{side} later"
        results += [
            result(f"{name}, first pass, time against decoding", "full lengths", first, "decode", at_most=1.3),
            result(f"{name}, first pass, speed against padding", "length scale 0.05", "padded", first, at_least=4),
            *(
                result(f"{name}, later epochs, speed against padding", data, "padded", later, at_least=10)
                for data in rows
            ),
        ]
    return results
