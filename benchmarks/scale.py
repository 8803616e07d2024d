"""Ten times the rows of the Criteo-shaped job, what its checkpoints cost, and the growth of every command."""

from pathlib import Path
from statistics import median

import growth
import jobs
from common import REPEATS, Result, ratios, scaled
from criteo import STEPS

_EXTRA_CHECKPOINTS = 9


def measure(folder: Path) -> list[Result]:
    steps = max(scaled(STEPS), 8)
    usual, tenfold = (jobs.criteo_file(folder, factor * steps * jobs.BATCH) for factor in (1, 10))
    # Often enough to stand out from the noise, yet so far apart that, as at the defaults, none waits for the last.
    saving = f"checkpoint.every_steps={10 * steps // (_EXTRA_CHECKPOINTS + 1)}"
    sides = [["--data", usual], ["--data", tenfold], [saving, "--data", tenfold]]
    small, large, saved = zip(
        *([jobs.train(jobs.CRITEO, *side) for side in sides] for _ in range(REPEATS)), strict=True
    )

    def seconds(runs: tuple[dict[str, float], ...]) -> list[float]:
        return [run["rows"] / run["rows_per_second"] for run in runs]

    peaks = [[run["peak_bytes"] / 1e9 for run in runs] for runs in (large, small)]
    # All that a checkpoint costs the loop: the pause for the copy, and the cores that its writing takes.
    costs = [(more - plain) / _EXTRA_CHECKPOINTS for more, plain in zip(seconds(saved), seconds(large), strict=True)]
    shares = [100 * cost / (epoch + cost) for cost, epoch in zip(costs, seconds(large), strict=True)]
    return [
        Result(
            "10x the rows, time",
            ratios(seconds(large), seconds(small)),
            at_most=11,
            detail=f"{median(seconds(large)):.1f} and {median(seconds(small)):.1f} s",
        ),
        Result(
            "10x the rows, peak memory",
            ratios(*peaks),
            at_most=1.1,
            detail=f"{median(peaks[0]):.2f} and {median(peaks[1]):.2f} GB",
        ),
        Result(
            "Training time lost to checkpoints, at one per epoch of the larger job",
            shares,
            "%",
            at_most=3,
            detail=f"{median(costs):.2f} s each, for 1.4 GB",
        ),
        *growth.measure(folder),
    ]
