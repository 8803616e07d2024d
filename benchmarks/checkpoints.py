"""The Criteo-shaped job with its run in a local S3 server, against the same job on disk.

The server is MinIO if `minio` is on the PATH (conda-forge's `minio-server`), and else moto, which is far slower.
The job has one core, which its uploads must share. The server has another, as a real one has its own machines.
"""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import jobs
from common import REPEATS, Result, ratios, scaled
from criteo import STEPS

from jagline.trainer.runs.files import remove
from jagline.trainer.runs.folder import RunFolder

_TABLE_ROWS = 100_000
_BUCKET = "bench"


@contextmanager
def s3_server(folder: Path) -> Iterator[str]:
    """Yields its name. The environment leads all clients to it, and to nothing else."""
    import boto3

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_REGION": "us-east-1", "NO_PROXY": "127.0.0.1"}
    os.environ |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "MINIO_ROOT_USER"), "dummy-key")
    os.environ |= dict.fromkeys(("AWS_SECRET_ACCESS_KEY", "MINIO_ROOT_PASSWORD"), "dummy-secret")
    os.environ |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
    os.environ |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    if minio := shutil.which("minio"):
        command = [minio, "server", f"--address=127.0.0.1:{port}", f"--certs-dir={folder}/certs", f"{folder}/objects"]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    last_core = {max(os.sched_getaffinity(0))}
    server = subprocess.Popen(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: os.sched_setaffinity(0, last_core),
    )
    try:
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            if server.poll() is not None:
                sys.exit("The S3 server did not start.")
            time.sleep(0.1)
        boto3.client("s3", region_name="us-east-1").create_bucket(Bucket=_BUCKET)
        yield "MinIO" if minio else "moto"
    finally:
        server.terminate()
        server.wait()


def measure(folder: Path) -> list[Result]:
    steps = max(scaled(5 * STEPS // 2), 8)
    rows = jobs.criteo_file(folder, steps * jobs.BATCH)
    # One checkpoint falls just past the middle, and is written in the background. The job waits for its last one.
    keys = [
        "embedding.encoding=hash",
        f"embedding.size={scaled(_TABLE_ROWS)}",
        f"checkpoint.every_steps={steps // 2 + 1}",
    ]

    def train(out: str) -> dict[str, Any]:
        began = time.perf_counter()
        command = ["-m", "jagline.trainer", "train", jobs.CRITEO, *keys, "--data", rows, "--out", out]
        jobs.finish(jobs.start(command, cores=1))
        wall = time.perf_counter() - began
        run = RunFolder(out)
        figures = (run.metrics() or {})["train"]
        size = sum(path.stat().st_size for path in run.checkpoints()[0].path.rglob("*") if path.is_file())
        remove(run.path)
        return {"training": figures["rows"] / figures["rows_per_second"], "wall": wall, "bytes": size}

    with s3_server(folder) as server:
        pairs = [(train(f"s3://{_BUCKET}/run"), train(str(folder / "run"))) for _ in range(REPEATS)]

    def result(title: str, key: str, at_most: float | None) -> Result:
        store, disk = ([run[key] for run in side] for side in zip(*pairs, strict=True))
        detail = f"{median(store):.1f} and {median(disk):.1f} s; {pairs[0][0]['bytes'] / 1e6:,.0f} MB each, {server}"
        return Result(title, ratios(store, disk), at_most=at_most, detail=detail)

    return [
        result("Checkpoints to a local S3 server, training time against disk", "training", 1.05),
        result("The same, time from launch to exit", "wall", None),
    ]
