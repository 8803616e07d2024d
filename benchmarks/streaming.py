"""The Criteo-shaped job from a producer process, and on dynamic tables, against Parquet and static tables."""

import sys
from pathlib import Path

import jobs
import pyarrow.parquet as pq
from common import Result, compared, free_port, interleaved, scaled
from criteo import STEPS

from jagline.batches import StreamProducer


def from_flight(path: Path) -> float:
    """Returns the rows per second of a job to which a producer process sends the file's rows."""
    address = f"flight://127.0.0.1:{free_port()}"
    producer = jobs.start([__file__, path, address])
    try:
        return jobs.train(jobs.CRITEO, f"data.stream.sample={path}", "--data", address).rows_per_second
    finally:
        producer.kill()
        producer.wait()


def measure(folder: Path) -> list[Result]:
    path = jobs.criteo_file(folder, max(scaled(STEPS), 8) * jobs.BATCH)

    def from_file(*keys: str) -> float:
        return jobs.train(jobs.CRITEO, *keys, "--data", path).rows_per_second

    speeds = interleaved(
        {
            "file": from_file,
            "stream": lambda: from_flight(path),
            "dynamic": lambda: from_file("embedding.encoding=dynamic"),
        }
    )
    static = speeds["file"]
    return [
        compared("Training from a stream, speed against Parquet", speeds["stream"], static, "rows/s", at_least=0.5),
        compared("Dynamic tables, speed against static ones", speeds["dynamic"], static, "rows/s", at_least=0.8),
    ]


if __name__ == "__main__":
    with StreamProducer(sys.argv[2]) as stream:
        for rows in pq.ParquetFile(sys.argv[1]).iter_batches(jobs.BATCH):
            stream.send(rows)
