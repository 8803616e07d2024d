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
from typing import NamedTuple

import jobs
from common import REPEATS, Result, compared, free_port, scaled
from criteo import STEPS

from jagline.trainer.runs.files import remove
from jagline.trainer.runs.folder import RunFolder

_TABLE_ROWS = 100_000
_BUCKET = "bench"


class _Job(NamedTuple):
    training_seconds: float
    wall_seconds: float
    checkpoint_bytes: int


def _point_clients_at(port: int) -> None:
    """Sets the environment so that every S3 client reaches the local server, and nothing else."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_REGION": "us-east-1", "NO_PROXY": "127.0.0.1"}
    os.environ |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "MINIO_ROOT_USER"), "dummy-key")
    os.environ |= dict.fromkeys(("AWS_SECRET_ACCESS_KEY", "MINIO_ROOT_PASSWORD"), "dummy-secret")
    os.environ |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
    os.environ |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def s3_server(folder: Path) -> Iterator[str]:
    """Runs an S3 server with an empty bucket on the last core, and yields the name of its program."""
    import boto3

    port = free_port()
    _point_clients_at(port)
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
        while not _is_listening(port):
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

    def train(out: str) -> _Job:
        began = time.perf_counter()
        jobs.jagline("train", jobs.CRITEO, *keys, "--data", rows, "--out", out, cores=1)
        wall_seconds = time.perf_counter() - began
        run = RunFolder(out)
        figures = run.metrics()["train"]
        size = sum(path.stat().st_size for path in run.checkpoints()[0].path.rglob("*") if path.is_file())
        remove(run.path)
        return _Job(figures["rows"] / figures["rows_per_second"], wall_seconds, size)

    in_store = []
    on_disk = []
    with s3_server(folder) as server:
        for _ in range(REPEATS):
            in_store.append(train(f"s3://{_BUCKET}/run"))
            on_disk.append(train(str(folder / "run")))

    unit = f"s; {in_store[0].checkpoint_bytes / 1e6:,.0f} MB each, {server}"
    training = ([job.training_seconds for job in side] for side in (in_store, on_disk))
    wall = ([job.wall_seconds for job in side] for side in (in_store, on_disk))
    return [
        compared("Checkpoints to a local S3 server, training time against disk", *training, unit, 1, at_most=1.05),
        compared("The same, time from launch to exit", *wall, unit, 1),
    ]
