"""The data sets that benchmarks share, and `jagline train` as a measured process."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

HERE = Path(__file__).parent
CRITEO = HERE / "criteo_shaped.yaml"
NUMBERS = 13
TABLES = 26
TABLE_ROWS = 400_000
DIM = 16
BATCH = 4096
_GROUP_ROWS = 32 * BATCH
_SCATTERING_PRIME = 2_654_435_761


class Finished(NamedTuple):
    """What a process printed, and what it cost."""

    output: str
    cpu_seconds: float
    peak_bytes: int


class TrainingJob(NamedTuple):
    """The speed of one `jagline train`."""

    rows: int
    rows_per_second: float
    seconds_to_first_step: float  # all of its time that was neither its steps nor its last checkpoint


def criteo_file(folder: Path, rows: int) -> Path:
    """Writes Criteo-shaped rows, unless they exist, and returns their file.

    IDs follow Zipf's law with exponent 1, and the popular ones are scattered over each table.
    """
    path = folder / f"criteo-{rows}.parquet"
    rng = np.random.default_rng(0)
    if path.exists():
        return path

    def row_group(size: int) -> pa.Table:
        ranks = np.exp(rng.random((TABLES, size)) * np.log(TABLE_ROWS)).astype(np.int64)
        ids = ranks * _SCATTERING_PRIME % TABLE_ROWS
        numbers = rng.standard_normal((NUMBERS, size), np.float32)
        label = rng.random(size) < 1 / (1 + np.exp(2 - numbers[0] - ids[0] % 2 * 2))
        number_columns = {f"I{n}": values for n, values in enumerate(numbers, 1)}
        id_columns = {f"C{n}": values for n, values in enumerate(ids, 1)}
        return pa.table({"label": label.astype(np.int8), **number_columns, **id_columns})

    with pq.ParquetWriter(path, row_group(1).schema) as writer:
        for start in range(0, rows, _GROUP_ROWS):
            writer.write_table(row_group(min(_GROUP_ROWS, rows - start)))
    return path


def pcvr_folder(folder: Path, rows: int, length_scale: float, *options: str) -> Path:
    """Writes synthetic PCVR rows, under the competition's schema if PCVR_SCHEMA names it, or else a stand-in."""
    out = folder / "-".join(["pcvr", str(rows), str(length_scale), *options])
    schema = ["--schema", os.environ["PCVR_SCHEMA"]] if "PCVR_SCHEMA" in os.environ else []
    if not out.exists():
        script = [sys.executable, HERE.parent / "examples" / "make_pcvr.py", out, *schema, *options]
        subprocess.run(
            [*map(str, script), f"--rows={rows}", f"--length-scale={length_scale}"], check=True, capture_output=True
        )
    return out


def start(command: Sequence[Any], cores: int | None = None) -> subprocess.Popen[str]:
    """Starts Python with these arguments.

    With `cores`, the process is pinned to that many, so that its background threads get no core for free.
    """
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    return subprocess.Popen(
        [sys.executable, *map(str, command)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
    )


def finish(process: subprocess.Popen[str]) -> Finished:
    """Waits for the process, and ends the benchmark if it failed."""
    output = process.stdout.read() if process.stdout else ""
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{process.args!r} failed:\n{output[-3000:]}")
    return Finished(output, usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss)


def jagline(*arguments: Any, cores: int | None = None) -> Finished:
    """Runs a jagline command in a process of its own."""
    return finish(start(["-P", "-m", "jagline.trainer", *arguments], cores))


def train(*arguments: Any, cores: int | None = None) -> TrainingJob:
    """Runs `jagline train` into a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="jagline-bench-") as out:
        began = time.perf_counter()
        jagline("train", *arguments, "--out", out, cores=cores)
        wall_seconds = time.perf_counter() - began
        figures = json.loads(Path(out, "metrics.json").read_text())["train"]
    launch_seconds = wall_seconds - figures["seconds"]["training"] - figures["seconds"]["final_checkpoint"]
    return TrainingJob(figures["rows"], figures["rows_per_second"], launch_seconds)


def seconds_to_import_torchrec() -> float:
    began = time.perf_counter()
    finish(start(["-c", "import os, torchrec; os._exit(0)"]))
    return time.perf_counter() - began
