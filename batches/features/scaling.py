"""Fits a column of numbers: its scale, its moments, and its quantile buckets or linear pieces."""

from typing import Literal

import numpy as np

from jagline.batches.encode import numeric

SCALE_WORDS = {"log": "log-scaled", "standard": "standardised", "none": "unscaled"}
_HEAVY_TAIL_KURTOSIS = 10  # a normal distribution has 3


def choose_scale(values: np.ndarray) -> Literal["standard", "log"]:
    """Returns `log` if a few values make up most of the variance and a logarithm cures that, or else `standard`."""

    def kurtosis(values: np.ndarray) -> float:
        squares = np.square((values - values.mean()) / (np.abs(values).max() or 1))
        return float(np.square(squares).mean() / max(squares.mean() ** 2, 1e-300))

    if len(values) < 2:
        return "standard"
    raw_kurtosis = kurtosis(values)
    if raw_kurtosis > _HEAVY_TAIL_KURTOSIS and kurtosis(numeric.signed_log(values)) < raw_kurtosis / 2:
        return "log"
    return "standard"


def fitted_moments(values: np.ndarray, scale: str | None) -> dict[str, np.ndarray]:
    """Returns the mean and standard deviation of each column of `values`, ignoring NaN, if `scale` needs them."""
    if scale == "none":
        return {}
    values = numeric.signed_log(values) if scale == "log" else values
    present = ~np.isnan(values)
    count = np.maximum(present.sum(0), 1)
    mean = np.where(present, values, 0).sum(0) / count
    deviation = np.sqrt(np.square(np.where(present, values - mean, 0)).sum(0) / count)
    # A constant column gets a deviation of 1, so that its rounding errors are not blown up.
    return {"moments": np.stack([mean, np.where(deviation > 1e-12 * np.abs(mean), deviation, 1.0)])}


def bucket_edges(values: np.ndarray, buckets: int) -> np.ndarray:
    """Returns at most `buckets - 1` edges that divide the values into buckets of similar size.

    Each edge lies midway between two values, so that rounding cannot move a value across it.
    """
    distinct, counts = np.unique(values, return_counts=True)
    # This indexes the largest distinct value below each edge.
    below_edge = np.arange(len(distinct) - 1)
    if len(distinct) > buckets:
        # One value that fills many quantiles, as 0 often does, must not use up the buckets of the others.
        cumulative = np.cumsum(np.minimum(counts, max(len(values) // buckets, 1)))
        below_edge = np.unique(np.searchsorted(cumulative, cumulative[-1] * np.arange(1, buckets) / buckets))
        below_edge = below_edge[below_edge < len(distinct) - 1]
    return np.asarray(distinct[below_edge] / 2 + distinct[below_edge + 1] / 2)


def knots(values: np.ndarray, pieces: int) -> np.ndarray:
    """Returns the `pieces + 1` ends of linear pieces that hold similar numbers of values.

    If there are too few distinct values, the last pieces have no width.
    """
    ends = np.array([values.min(), *bucket_edges(values, pieces), values.max()]) if len(values) else np.zeros(1)
    return np.pad(ends, (0, pieces + 1 - len(ends)), "edge")
