"""Fitting numbers: their scale, moments and quantile buckets."""

from typing import Literal

import numpy as np

from jagline.batches.encode import numeric

SCALE_WORDS = {"log": "log-scaled", "standard": "standardised", "none": "unscaled"}


def choose_scale(values: np.ndarray) -> Literal["standard", "log"]:
    """`log` where it tames a heavy tail: where a few values would otherwise make up most of the variance."""

    def kurtosis(values: np.ndarray) -> float:
        squares = np.square((values - values.mean()) / (np.abs(values).max() or 1))
        return float(np.square(squares).mean() / max(squares.mean() ** 2, 1e-300))

    if len(values) < 2:
        return "standard"
    plain = kurtosis(values)
    return "log" if plain > 10 and kurtosis(numeric.signed_log(values)) < plain / 2 else "standard"


def fitted_moments(values: np.ndarray, scale: str | None) -> dict[str, np.ndarray]:
    """The mean and the deviation of each column of `values`, past its NaNs, if `scale` needs them."""
    if scale == "none":
        return {}
    values = numeric.signed_log(values) if scale == "log" else values
    present = ~np.isnan(values)
    count = np.maximum(present.sum(0), 1)
    mean = np.where(present, values, 0).sum(0) / count
    deviation = np.sqrt(np.square(np.where(present, values - mean, 0)).sum(0) / count)
    return {"moments": np.stack([mean, np.where(deviation > 1e-12 * np.abs(mean), deviation, 1.0)])}


def bucket_edges(values: np.ndarray, buckets: int) -> np.ndarray:
    """At most `buckets - 1` edges, each midway between two values, so that rounding cannot move a value across one."""
    distinct, counts = np.unique(values, return_counts=True)
    last = np.arange(len(distinct) - 1)
    if len(distinct) > buckets:
        # One value that fills many quantiles, as 0 often does, must not use up the buckets of the others.
        reach = np.cumsum(np.minimum(counts, max(len(values) // buckets, 1)))
        last = np.unique(np.searchsorted(reach, reach[-1] * np.arange(1, buckets) / buckets))
        last = last[last < len(distinct) - 1]
    return np.asarray(distinct[last] / 2 + distinct[last + 1] / 2)


def knots(values: np.ndarray, pieces: int) -> np.ndarray:
    """The `pieces + 1` ends of linear pieces that hold equally many values. With few values, the last are empty."""
    ends = np.array([values.min(), *bucket_edges(values, pieces), values.max()]) if len(values) else np.zeros(1)
    return np.pad(ends, (0, pieces + 1 - len(ends)), "edge")
