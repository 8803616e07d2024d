"""The Criteo-shaped job from a producer process, and on dynamic tables, against Parquet and static tables."""

import socket
import sys
from pathlib import Path
from statistics import median

import jobs
import pyarrow.parquet as pq
from common import Result, interleaved, ratios, scaled
from criteo import STEPS

from jagline.batches import StreamProducer


def from_flight(path: Path) -> float:
    """Rows per second, with the file's rows sent by a producer process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"flight://127.0.0.1:{probe.getsockname()[1]}"
    producer = jobs.start([__file__, path, address])
    try:
        return float(jobs.train(jobs.CRITEO, f"data.stream.sample={path}", "--data", address)["rows_per_second"])
    finally:
        producer.kill()
        producer.wait()


def measure(folder: Path) -> list[Result]:
    path = jobs.criteo_file(folder, max(scaled(STEPS), 8) * jobs.BATCH)

    def from_file(*keys: str) -> float:
        return float(jobs.train(jobs.CRITEO, *keys, "--data", path)["rows_per_second"])

    speeds = interleaved(
        {
            "file": from_file,
            "stream": lambda: from_flight(path),
            "dynamic": lambda: from_file("embedding.encoding=dynamic"),
        }
    )
    titles = {
        "stream": "Training from a stream, speed against Parquet",
        "dynamic": "Dynamic tables, speed against static ones",
    }
    return [
        Result(
            title,
            ratios(speeds[side], speeds["file"]),
            at_least=0.8 if side == "dynamic" else 0.5,
            detail=f"{median(speeds[side]):,.0f} and {median(speeds['file']):,.0f} rows/s",
        )
        for side, title in titles.items()
    ]


if __name__ == "__main__":
    with StreamProducer(sys.argv[2]) as stream:
        for rows in pq.ParquetFile(sys.argv[1]).iter_batches(jobs.BATCH):
            stream.send(rows)
