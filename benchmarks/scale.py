"""Ten times the rows of the Criteo-shaped job, what its checkpoints cost, and the growth of every command."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

import growth
import jobs
from common import REPEATS, Result, compared, scaled
from criteo import STEPS

_EXTRA_CHECKPOINTS = 9


def measure(folder: Path) -> Iterator[Result]:
    steps = max(scaled(STEPS), 8)
    usual_rows = jobs.criteo_file(folder, steps * jobs.BATCH)
    tenfold_rows = jobs.criteo_file(folder, 10 * steps * jobs.BATCH)
    # There are enough checkpoints to stand out from the noise, yet so few that none has to wait for the one before.
    saving = f"checkpoint.every_steps={10 * steps // (_EXTRA_CHECKPOINTS + 1)}"
    small = []
    large = []
    with_checkpoints = []
    for _ in range(REPEATS):
        small.append(jobs.train(jobs.CRITEO, "--data", usual_rows))
        large.append(jobs.train(jobs.CRITEO, "--data", tenfold_rows))
        with_checkpoints.append(jobs.train(jobs.CRITEO, saving, "--data", tenfold_rows))

    seconds = ([job.training_seconds for job in side] for side in (large, small))
    yield compared("10x the rows, time", *seconds, "s", 1, at_most=11)
    peaks = ([job.peak_bytes / 1e9 for job in side] for side in (large, small))
    yield compared("10x the rows, peak memory", *peaks, "GB", 2, at_most=1.1)

    # The added time is all that a checkpoint costs the loop: the pause for the copy, and the cores that write it.
    costs = [
        (saved.training_seconds - plain.training_seconds) / _EXTRA_CHECKPOINTS
        for saved, plain in zip(with_checkpoints, large, strict=True)
    ]
    shares = [100 * cost / (plain.training_seconds + cost) for cost, plain in zip(costs, large, strict=True)]
    title = "Training time lost to checkpoints, at one per epoch of the larger job"
    yield Result(title, shares, "%", at_most=3, detail=f"{median(costs):.2f} s each, for 1.4 GB")
    yield from growth.measure(folder)
