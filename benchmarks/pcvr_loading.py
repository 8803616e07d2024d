"""The trainer's loader on PCVR data, up to finished batches with their distinct IDs, in CPU time."""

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

from jagline.trainer.environment import import_torchrec

BATCH = 256


class Loader:
    """What `jagline train` puts between the files and the pipeline."""

    def __init__(self, folder: Path, *keys: str) -> None:
        import_torchrec()
        from jagline.batches.encode.encoder import Encoder
        from jagline.batches.inference.fit import fit
        from jagline.batches.plan import DataPlan
        from jagline.batches.sources.opening import open_source
        from jagline.batches.splits import Selection
        from jagline.configs import load_config

        lengths = [f"sequences.{name}.max_length={length}" for name, length in MAX_LENGTHS.items()]
        source = open_source(folder)
        fitted = fit(source, load_config(None, [f"data.train={folder}", "data.valid_ratio=0", *lengths, *keys]))
        self.encoder, self.config = Encoder(fitted.config, fitted.statistics), fitted.config
        self._plan = DataPlan(Selection.everything(source), fitted.config.data.window_rows or 1, shuffle=True)

    def batches(self, epoch: int, device: str = "cpu") -> Iterable[Any]:
        from jagline.batches.loader import deal_for, load_steps
        from jagline.batches.training import BatchMaker
        from jagline.batches.windows import WindowReader

        if epoch == 0:
            self._reader = WindowReader(self._plan, self.encoder, True, True, self.config.data.cache)
            self._maker = BatchMaker(self.encoder.layout, torch.device(device))
        deal = deal_for(self._plan, [(0, self._plan.rows)], self.config.train.batch_size or 1, 1)
        steps = load_steps(self._reader, epoch, deal, 0, count_tokens=True)
        with closing(self._maker.prefetched(steps, self.config.data.prefetch)) as batches:
            yield from batches


def decoded(folder: Path) -> Iterable[Any]:
    for path in sorted(folder.glob("*.parquet")):
        yield from pq.ParquetFile(path).iter_batches(use_threads=False)


def cpu_seconds(items: Callable[[], Iterable[Any]]) -> Callable[[], float]:
    def run() -> float:
        began = time.process_time()
        for _ in items():
            pass
        return time.process_time() - began

    return run


def _times(folder: Path, rows: int, length_scale: float) -> dict[str, list[float]]:
    data = jobs.pcvr_folder(folder, rows, length_scale)
    loader = Loader(data, f"train.batch_size={BATCH}")
    sides = {
        "decode": lambda: decoded(data),
        "padded": lambda: padded_batches(data, BATCH),
        "first": lambda: loader.batches(0),
        "later": lambda: loader.batches(1),
    }
    return interleaved({name: cpu_seconds(side) for name, side in sides.items()})


def measure(folder: Path) -> list[Result]:
    rows = {"full lengths": scaled(6000), "length scale 0.05": scaled(20_000)}
    times = {name: _times(folder, count, scale) for (name, count), scale in zip(rows.items(), (1.0, 0.05), strict=True)}

    def result(title: str, data: str, top: str, bottom: str, **target: Any) -> Result:
        detail = " and ".join(f"{rows[data] / median(times[data][side]):,.0f}" for side in (top, bottom))
        return Result(
            f"PCVR loading, {title}, {data}",
            ratios(times[data][top], times[data][bottom]),
            detail=f"{detail} rows per CPU-second",
            **target,
        )

    return [
        result("first pass, time against bare decoding", "full lengths", "first", "decode", at_most=1.3),
        result("first pass, speed against padding row by row", "length scale 0.05", "padded", "first", at_least=4),
        *(
            result("later epochs, speed against padding row by row", data, "padded", "later", at_least=10)
            for data in rows
        ),
    ]
