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
        """The standard error of the difference."""
        return (self.high - self.low) / (2 * _Z)

    @staticmethod
    def of(difference: float, error: float) -> "Difference":
        """Returns the interval and p-value of a normally distributed estimate with this standard error."""
        p_value = math.erfc(abs(difference) / error / math.sqrt(2)) if error else float(difference == 0)
        return Difference(difference, difference - _Z * error, difference + _Z * error, p_value)


def _placements(positive: np.ndarray, scores: np.ndarray) -> list[np.ndarray]:
    """Returns the share of the other class below each positive row, and below each negative one. Ties count half."""
    return [_share_below(scores[positive], scores[~positive]), _share_below(scores[~positive], scores[positive])]


def _share_below(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    ordered = np.sort(others)
    return (np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")) / (2 * len(ordered))


def auc_difference(positive: np.ndarray, first: np.ndarray, second: np.ndarray) -> Difference | None:
    """Returns the second's AUC less the first's, or None unless each class has two rows."""
    if min(np.count_nonzero(positive), np.count_nonzero(~positive)) < 2:
        return None
    gains = [
        after - before
        for before, after in zip(_placements(positive, first), _placements(positive, second), strict=True)
    ]
    return Difference.of(float(gains[0].mean()), math.sqrt(sum(gain.var(ddof=1) / len(gain) for gain in gains)))
