"""A small job whose rows can be told apart by the head, for the tests that interrupt it."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import yaml

from jagline.trainer import Callback

from support import TIMEOUT, click_rows

ROWS = 1200


def write_job(folder, **sections):
    """Writes three files of rows and a config, and returns the config's path."""
    data = Path(folder) / "data"
    data.mkdir(parents=True)
    table = click_rows(ROWS).drop_columns("bought").append_column("a_number", [np.arange(1.0, ROWS + 1)])
    for place, (start, size) in enumerate([(0, 700), (700, 1), (701, 499)]):
        pq.write_table(
            table.slice(start, size), data / f"{place}.parquet", row_group_size=250, write_page_checksum=True
        )
    config = {
        "data": {"train": str(data), "label": "clicked", "window_rows": 256, "valid_ratio": 0},
        "features": {"a_number": {"type": "number", "scale": "none", "buckets": 0}},
        "embedding": {"dim": 8},
        "model": {"name": "support.heads:Spy"},
        "train": {"epochs": 2, "batch_size": 50, "tensorboard": False, "patience": None},
        "checkpoint": {"every_steps": 5},
    }
    path = Path(folder) / "job.yaml"
    path.write_text(yaml.safe_dump({key: config.get(key, {}) | sections.get(key, {}) for key in config | sections}))
    return path


class Terminate(Callback):
    """Sends the job a SIGTERM."""

    def __init__(self, after_step):
        self._step = after_step

    def after_step(self, state):
        if state.progress.step == self._step:
            os.kill(os.getpid(), signal.SIGTERM)


def spied_rows(log):
    """The rows that reached the head, per step, over all ranks."""
    ranks = [path.read_text().splitlines() for path in sorted(log.parent.glob(f"{log.name}.*"))]
    return [[int(row) for line in step for row in line.split()] for step in zip(*ranks, strict=True)]


def wait_for(condition, process=None):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[1][-3000:]
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)
