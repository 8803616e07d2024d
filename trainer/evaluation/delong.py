"""The uncertainty of a difference between two AUCs on the same rows (DeLong, DeLong and Clarke-Pearson, 1988)."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Difference:
    difference: float
    low: float  # of the 95% interval
    high: float
    p_value: float

    @property
    def error(self) -> float:
        """The standard error."""
        return (self.high - self.low) / (2 * _Z)

    @staticmethod
    def of(difference: float, error: float) -> "Difference":
        """From a normal estimate and its standard error."""
        p_value = math.erfc(abs(difference) / error / math.sqrt(2)) if error else float(difference == 0)
        return Difference(difference, difference - _Z * error, difference + _Z * error, p_value)


def _placements(positive: np.ndarray, scores: np.ndarray) -> list[np.ndarray]:
    """For each positive row, then each negative one, the share of the other class below it. Ties count half."""
    classes = scores[positive], scores[~positive]
    return [
        (np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")) / (2 * len(others))
        for own, others in zip(classes, map(np.sort, classes[::-1]), strict=True)
    ]


def auc_difference(positive: np.ndarray, first: np.ndarray, second: np.ndarray) -> Difference | None:
    """The second's AUC less the first's. None without two rows of each class."""
    if min(np.count_nonzero(positive), np.count_nonzero(~positive)) < 2:
        return None
    gains = [b - a for a, b in zip(_placements(positive, first), _placements(positive, second), strict=True)]
    return Difference.of(float(gains[0].mean()), math.sqrt(sum(gain.var(ddof=1) / len(gain) for gain in gains)))
