"""From Parquet to the trainer's batches, and the profile pass before it, against plain decoding of the same file."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

import jobs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import Result, interleaved, ratios, scaled

from jagline.trainer.runtime.environment import import_torchrec

BATCH = 8192
ROWS = 512 * BATCH


class Loader:
    """The loader that `jagline train` puts between the files and TorchRec's pipeline, without the model."""

    def __init__(self, path: Path, *keys: str, config: Path | None = None) -> None:
        import_torchrec()
        from jagline.batches.features.encoder import Encoder
        from jagline.batches.planning.plan import DataPlan
        from jagline.batches.planning.splits import Selection
        from jagline.batches.sources.opening import open_source
        from jagline.configs import load_config

        self._source = open_source(path)
        self._user_config = load_config(config, [f"data.train={path}", "data.valid_ratio=0", *keys])
        fitted = self.fit()
        self.encoder = Encoder(fitted.config, fitted.statistics)
        self.config = fitted.config
        self._plan = DataPlan(Selection.everything(self._source), fitted.config.data.window_rows or 1, shuffle=True)

    def fit(self) -> Any:
        from jagline.batches.schema.fit import fit

        return fit(self._source, self._user_config)

    def batches(self, epoch: int, device: str = "cpu", threads: int = 1, cached: bool = True) -> Iterable[Any]:
        """Yields an epoch's batches. With `cached`, encoded rows are kept, as in a job of several epochs."""
        import torch

        from jagline.batches.loading.loader import assignment_for, load_steps
        from jagline.batches.loading.training_batch import BatchMaker
        from jagline.batches.loading.windows import WindowReader

        if epoch == 0:
            cache = self.config.data.cache if cached else 0
            self._reader = WindowReader(self._plan, self.encoder, True, True, cache, threads)
            self._maker = BatchMaker(self.encoder.layout, torch.device(device))
        assignment = assignment_for(self._plan, [(0, self._plan.rows)], self.config.train.batch_size or 1, 1)
        steps = load_steps(self._reader, epoch, assignment, 0, count_tokens=True)
        with closing(self._maker.prefetched(steps, self.config.data.prefetch, threads)) as batches:
            yield from batches


def decoded(path: Path) -> Iterable[Any]:
    """Yields the batches that pyarrow decodes on one thread, which is the least that any loader must do."""
    for file in sorted(path.glob("*.parquet")) if path.is_dir() else [path]:
        yield from pq.ParquetFile(file).iter_batches(use_threads=False)


def timer(
    make_batches: Callable[[], Iterable[Any]], clock: Callable[[], float] = time.process_time
) -> Callable[[], float]:
    """Returns a side for `interleaved`, which times the iteration over what `make_batches` returns."""

    def run() -> float:
        batches = make_batches()
        began = clock()
        for _ in batches:
            pass
        return clock() - began

    return run


def string_file(integers: Path) -> Path:
    """Writes the same rows with each ID as eight hexadecimal digits, as Criteo's are, and returns their file."""
    path = integers.with_suffix(".strings.parquet")
    source = pq.ParquetFile(integers)
    if path.exists():
        return path
    spellings = pa.array([f"{value:08x}" for value in np.random.default_rng(0).integers(0, 2**32, jobs.TABLE_ROWS)])
    schema = pa.schema(field.with_type(pa.string()) if field.name[0] == "C" else field for field in source.schema_arrow)
    with pq.ParquetWriter(path, schema) as writer:
        for group in map(source.read_row_group, range(source.num_row_groups)):
            columns = [spellings.take(group[name]) if name[0] == "C" else group[name] for name in schema.names]
            writer.write_table(pa.table(columns, schema))
    return path


def measure(folder: Path) -> list[Result]:
    os.environ.setdefault("JAGLINE_KERNELS", "numba")  # Any long job would choose the kernels.
    rows = max(scaled(ROWS), 32 * BATCH)
    integers = jobs.criteo_file(folder, rows)
    strings = string_file(integers)
    batch = f"train.batch_size={BATCH}"
    by_vocabulary = Loader(strings, "data.label=label", "embedding.encoding=vocabulary", batch)
    by_identity = Loader(integers, batch, config=jobs.CRITEO)
    sides = {
        "decode strings": timer(lambda: decoded(strings)),
        "strings": timer(lambda: by_vocabulary.batches(0, cached=False)),
        "caching": timer(lambda: by_vocabulary.batches(0)),
        "profile": timer(lambda: (by_vocabulary.fit() for _ in range(1))),
        "decode integers": timer(lambda: decoded(integers)),
        "integers": timer(lambda: by_identity.batches(0, cached=False)),
        "1 thread": timer(lambda: _on_cores(1, by_vocabulary), time.perf_counter),
        "2 threads": timer(lambda: _on_cores(2, by_vocabulary), time.perf_counter),
    }
    # A job loads the kernels and builds the hash tables only once, so do that before the timing.
    for name in ("strings", "integers"):
        sides[name]()
    times = interleaved(sides)

    def result(title: str, top: str, bottom: str, unit: str = "CPU-second", **target: Any) -> Result:
        detail = " and ".join(f"{rows / median(times[side]):,.0f}" for side in (top, bottom))
        return Result(title, ratios(times[top], times[bottom]), detail=f"{detail} rows per {unit}", **target)

    return [
        result("Feeding string IDs, first pass, time against decoding", "strings", "decode strings", at_most=1.6),
        result("The same while filling the cache for later epochs", "caching", "decode strings", at_most=1.6),
        result("Feeding integer IDs, first pass, time against decoding", "integers", "decode integers", at_most=2),
        result("Profiling string IDs, time against decoding", "profile", "decode strings", at_most=1.6),
        result("Feeding string IDs, speed on 2 cores against 1", "1 thread", "2 threads", "second", at_least=1.7),
    ]


def _on_cores(cores: int, loader: Loader) -> Iterable[Any]:
    """Yields the loader's batches while the process is pinned to this many cores.

    Even one worker has a second thread that collates, and that must not get a core for free. New threads inherit the
    pinning.
    """
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    try:
        yield from loader.batches(0, threads=cores, cached=False)
    finally:
        os.sched_setaffinity(0, allowed)
