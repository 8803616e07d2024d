"""This checkout against earlier releases, in turns, so that a change in the code shows apart from one in the host."""

import compileall
import os
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import criteo
import jobs
from common import REPEATS, Result, ratios, scaled

from jagline.trainer.runtime.machine import usable_cores

# The earlier commits that this checkout is timed against. The last of them is the latest release.
RELEASES = os.environ.get("BENCH_RELEASES", "af74d32 ec43089").split()
PACKAGES = ("batches", "configs", "embeddings", "trainer")
NOW = "this checkout"
_LAUNCH = "Launch to the first step beyond importing torchrec, seconds"


def _unpack(folder: Path, commit: str) -> Path:
    """Unpacks an earlier commit of jagline, and returns the folder that imports it through PYTHONPATH."""
    package = folder / commit / "jagline"
    package.mkdir(parents=True)
    archive = subprocess.check_output(["git", "archive", commit, *PACKAGES], cwd=jobs.HERE.parent)
    subprocess.run(["tar", "-x", "-C", package], input=archive, check=True)
    compileall.compile_dir(package, quiet=1)
    return package.parent


def _figures(folder: Path, data: Path, release: Path | None) -> dict[str, float]:
    """Measures one release once, and returns its figures by their titles."""
    figures = {}
    for cores in sorted({1, usable_cores()}):
        run = jobs.train(jobs.CRITEO, "--data", data, cores=cores, release=release)
        figures[f"Criteo-shaped on {cores} core(s), rows/s"] = run.rows_per_second
    figures[_LAUNCH] = run.seconds_to_first_step - jobs.seconds_to_import_torchrec()
    output = jobs.finish(jobs.start([jobs.HERE / "serving.py", release or folder], release=release)).output
    served, bare = map(float, output.split()[-2:])
    return figures | {"The server under 16 clients, rows/s": served, "The bare Predictor, rows/s": bare}


def measure(folder: Path) -> Iterator[Result]:
    # The releases are compiled to bytecode, as pip would do, so this checkout must be too.
    for package in PACKAGES:
        compileall.compile_dir(jobs.HERE.parent / package, quiet=1)
    data = jobs.criteo_file(folder, scaled(criteo.STEPS) * jobs.BATCH)
    releases = {commit: _unpack(folder, commit) for commit in RELEASES} | {NOW: None}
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
