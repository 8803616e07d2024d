"""The Criteo-shaped job from a Delta table against its own Parquet files, and from Kafka against Arrow Flight."""

import math
import sys
from contextlib import closing
from pathlib import Path

import jobs
import pyarrow.parquet as pq
from common import Result, compared, interleaved, scaled
from deltalake import write_deltalake
from streaming import from_flight

sys.path.append(str(jobs.HERE.parent / "tests"))
from support.kafka import Cluster

STEPS = 96
# The mock cluster keeps about 5 MB of a partition, and a message of one batch has 1.1 MB.
_MESSAGES_PER_PARTITION = 4


def measure(folder: Path) -> list[Result]:
    steps = max(scaled(STEPS), 8)
    path = jobs.criteo_file(folder, steps * jobs.BATCH)
    table = folder / "criteo-delta"
    for rows in pq.ParquetFile(path).iter_batches(32 * jobs.BATCH):
        write_deltalake(table, rows, mode="append")

    def speed(*arguments: object) -> float:
        job = jobs.train(jobs.CRITEO, *arguments)
        assert job.rows == steps * jobs.BATCH
        return job.rows_per_second

    with closing(Cluster()) as cluster:
        partitions = math.ceil(steps / _MESSAGES_PER_PARTITION)
        topic = cluster.topic("criteo", partitions)
        for number, rows in enumerate(pq.ParquetFile(path).iter_batches(jobs.BATCH)):
            cluster.send(topic, number % partitions, [rows])
        stream_keys = [f"data.stream.sample={path}", "data.stream.kafka.stop_at_end=true"]
        speeds = interleaved(
            {
                "Delta": lambda: speed("--data", table),
                "the same Parquet files": lambda: speed("--data", table / "*.parquet"),
                "Kafka with Arrow messages": lambda: speed(*stream_keys, "--data", topic),
                "Flight": lambda: from_flight(path),
            }
        )

    def against(side: str, baseline: str, at_least: float) -> Result:
        title = f"Training from {side}, speed against {baseline}"
        return compared(title, speeds[side], speeds[baseline], "rows/s", at_least=at_least)

    return [against("Delta", "the same Parquet files", 0.95), against("Kafka with Arrow messages", "Flight", 0.8)]
