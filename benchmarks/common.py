"""How every benchmark measures: the sides interleaved in one run, and the ratio as a median with its spread."""

import os
import socket
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

# BENCH_SCALE=0.1 gives a quick look; published figures use 1.
SCALE = float(os.environ.get("BENCH_SCALE", 1))
REPEATS = int(os.environ.get("BENCH_REPEATS", 3))


@dataclass(frozen=True)
class Result:
    """One line of the printed table: a figure for each repeat, and the target that their median should meet."""

    name: str
    values: Sequence[float]
    unit: str = "x"
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""  # the absolute figures behind the ratio

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def met(self) -> bool:
        if self.at_least is not None and not self.median >= self.at_least:
            return False
        return self.at_most is None or self.median <= self.at_most


def interleaved(sides: Mapping[str, Callable[[], float]], repeats: int = REPEATS) -> dict[str, list[float]]:
    """Returns each side's figure for each repeat. The sides take turns, so that a noisy minute slows them all."""
    figures: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(repeats):
        for name, side in sides.items():
            figures[name].append(side())
    return figures


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    return [top / bottom for top, bottom in zip(numerators, denominators, strict=True)]


def scaled(count: int) -> int:
    """Returns a size of data multiplied by BENCH_SCALE."""
    return max(round(count * SCALE), 1)


def compared(
    name: str,
    numerators: Sequence[float],
    denominators: Sequence[float],
    unit: str,
    decimals: int = 0,
    at_least: float | None = None,
    at_most: float | None = None,
) -> Result:
    """Returns the ratio of two sides' figures, with the median of each side as its detail."""
    medians = " and ".join(f"{statistics.median(side):,.{decimals}f}" for side in (numerators, denominators))
    return Result(name, ratios(numerators, denominators), "x", at_least, at_most, f"{medians} {unit}")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
