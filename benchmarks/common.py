"""How every benchmark measures: the sides interleaved in one run, and the ratio as a median with its spread."""

import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

# BENCH_SCALE=0.1 gives a quick look; published figures use 1.
SCALE = float(os.environ.get("BENCH_SCALE", 1))
REPEATS = int(os.environ.get("BENCH_REPEATS", 3))
# The earlier commits that this checkout is timed against. The last of them is the latest release.
RELEASES = os.environ.get("BENCH_RELEASES", "af74d32 ec43089").split()


@dataclass(frozen=True)
class Result:
    name: str
    values: Sequence[float]  # one per repeat
    unit: str = "x"
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""  # the absolute figures behind the ratio

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def met(self) -> bool:
        return (self.at_least is None or self.median >= self.at_least) and (
            self.at_most is None or self.median <= self.at_most
        )


def interleaved(sides: Mapping[str, Callable[[], float]], repeats: int = REPEATS) -> dict[str, list[float]]:
    """Each side's figure per repeat. The sides take turns, so that a noisy minute hits them all."""
    figures: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(repeats):
        for name, side in sides.items():
            figures[name].append(side())
    return figures


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    return [top / bottom for top, bottom in zip(numerators, denominators, strict=True)]


def scaled(count: int) -> int:
    return max(round(count * SCALE), 1)
