"""The data sets that benchmarks share, and `jagline train` as a measured process."""

import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

HERE = Path(__file__).parent
CRITEO = HERE / "criteo_shaped.yaml"
NUMBERS = 13
TABLES = 26
TABLE_ROWS = 400_000
BATCH = 4096
_GROUP_ROWS = 32 * BATCH


def criteo_file(folder: Path, rows: int) -> Path:
    """IDs follow Zipf's law with exponent 1, and the popular ones are scattered over each table."""
    path = folder / f"criteo-{rows}.parquet"
    rng = np.random.default_rng(0)
    if path.exists():
        return path

    def group(size: int) -> pa.Table:
        ranks = np.exp(rng.random((TABLES, size)) * np.log(TABLE_ROWS)).astype(np.int64)
        ids = ranks * 2_654_435_761 % TABLE_ROWS
        numbers = rng.standard_normal((NUMBERS, size), np.float32)
        label = rng.random(size) < 1 / (1 + np.exp(2 - numbers[0] - ids[0] % 2 * 2))
        columns = {f"I{n}": values for n, values in enumerate(numbers, 1)}
        return pa.table({"label": label.astype(np.int8), **columns, **{f"C{n}": v for n, v in enumerate(ids, 1)}})

    with pq.ParquetWriter(path, group(1).schema) as writer:
        for start in range(0, rows, _GROUP_ROWS):
            writer.write_table(group(min(_GROUP_ROWS, rows - start)))
    return path


def pcvr_folder(folder: Path, rows: int, length_scale: float, *more: str) -> Path:
    """Synthetic rows, under the competition's schema if PCVR_SCHEMA names its file, and else under a stand-in."""
    out = folder / "-".join(["pcvr", str(rows), str(length_scale), *more])
    schema = ["--schema", os.environ["PCVR_SCHEMA"]] if "PCVR_SCHEMA" in os.environ else []
    if not out.exists():
        script = [sys.executable, HERE.parent / "examples" / "make_pcvr.py", out, *schema, *more]
        subprocess.run(
            [*map(str, script), f"--rows={rows}", f"--length-scale={length_scale}"], check=True, capture_output=True
        )
    return out


def release(folder: Path, commit: str) -> Path:
    """Unpacks an earlier commit of jagline, and returns the folder that imports it through PYTHONPATH."""
    package = folder / commit / "jagline"
    if not package.exists():
        package.mkdir(parents=True)
        command = ["git", "archive", commit, "batches", "configs", "embeddings", "trainer"]
        archive = subprocess.run(command, cwd=HERE.parent, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", package], input=archive, check=True)
        compileall.compile_dir(package, quiet=1)
    return package.parent


def start(command: Sequence[Any], cores: int | None = None, release: Path | None = None) -> subprocess.Popen[str]:
    """Starts Python with these arguments, on this checkout's jagline or on an earlier `release`.

    With `cores`, the process is pinned to that many, so that its background threads get no core for free.
    """
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    return subprocess.Popen(
        [sys.executable, *map(str, command)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={**os.environ, "PYTHONPATH": str(release)} if release else None,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
    )


def finish(process: subprocess.Popen[str]) -> tuple[str, Any]:
    """The process's output and resource usage."""
    output = process.stdout.read() if process.stdout else ""
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{process.args!r} failed:\n{output[-3000:]}")
    return output, usage


def train(*arguments: Any, cores: int | None = None, release: Path | None = None) -> dict[str, Any]:
    """`train` of the run's metrics.json, with the process's `wall` seconds and `peak_bytes`."""
    out = Path(tempfile.mkdtemp(prefix="jagline-bench-"))
    try:
        began = time.perf_counter()
        _, usage = finish(start(["-m", "jagline.trainer", "train", *arguments, "--out", out], cores, release))
        wall = time.perf_counter() - began
        return dict(
            json.loads((out / "metrics.json").read_text())["train"], wall=wall, peak_bytes=1024 * usage.ru_maxrss
        )
    finally:
        shutil.rmtree(out)


def seconds_to_first_step(run: dict[str, Any]) -> float:
    """How long a job that `train` ran took beyond its steps and its last checkpoint."""
    return float(run["wall"] - run["seconds"]["training"] - run["seconds"]["final_checkpoint"])


def seconds_to_import_torchrec() -> float:
    began = time.perf_counter()
    finish(start(["-c", "import os, torchrec; os._exit(0)"]))
    return time.perf_counter() - began
