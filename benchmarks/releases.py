"""This checkout against earlier releases, in turns, so that a change in the code shows apart from one in the host."""

import compileall
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import criteo
import jobs
from common import RELEASES, REPEATS, Result, ratios, scaled

from jagline.trainer.runtime.machine import usable_cores

NOW = "this checkout"
_LAUNCH = "Launch to the first step beyond importing torchrec, seconds"


def _figures(folder: Path, data: Path, release: Path | None) -> dict[str, float]:
    """One turn of one release."""
    figures = {}
    for cores in sorted({1, usable_cores()}):
        run = jobs.train(jobs.CRITEO, "--data", data, cores=cores, release=release)
        figures[f"Criteo-shaped on {cores} core(s), rows/s"] = run["rows_per_second"]
    figures[_LAUNCH] = jobs.seconds_to_first_step(run) - jobs.seconds_to_import_torchrec()
    output, _ = jobs.finish(jobs.start([jobs.HERE / "serving.py", release or folder], release=release))
    served, bare = map(float, output.split()[-2:])
    return figures | {"The server under 16 clients, rows/s": served, "The bare Predictor, rows/s": bare}


def measure(folder: Path) -> Iterator[Result]:
    for package in ("batches", "configs", "embeddings", "trainer"):  # as the releases are, and as pip would
        compileall.compile_dir(jobs.HERE.parent / package, quiet=1)
    data = jobs.criteo_file(folder, scaled(criteo.STEPS) * jobs.BATCH)
    releases = {commit: jobs.release(folder, commit) for commit in RELEASES} | {NOW: None}
    turns: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(REPEATS):
        for side, release in releases.items():
            for name, figure in _figures(folder, data, release).items():
                turns[name][side].append(figure)
    for name, sides in turns.items():
        for commit in RELEASES:
            detail = f"{median(sides[NOW]):,.5g} and {median(sides[commit]):,.5g}"
            at_most = 0.5 if name == _LAUNCH and commit == RELEASES[-1] else None
            yield Result(f"{name}, against {commit}", ratios(sides[NOW], sides[commit]), at_most=at_most, detail=detail)
