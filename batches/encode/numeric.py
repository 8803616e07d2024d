"""Encodes numbers and vectors of floats: scaling, quantile buckets and linear pieces."""

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError, ListCutter, floats, ranges, row_of_entry
from jagline.batches.encode.ids import MISSING
from jagline.batches.keys import compiled

# Standardised values are clipped to this many deviations, so that one wild value cannot wreck a step or a served score.
_CLIP = 10.0
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def signed_log(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values)), values)


def scaled(values: np.ndarray, scale: str | None, moments: np.ndarray | None) -> np.ndarray:
    """Returns the values as dense inputs, standardised if there are `moments`, and with 0 where one is missing."""
    if compiled.active() and values.ndim == 1 and moments is not None:
        from jagline.batches.encode import kernels

        out = np.empty(len(values), np.float32)
        values = signed_log(values.astype(np.float64)) if scale == "log" else values
        kernels.standardised(values, moments[0].item(), moments[1].item(), _CLIP, out)
        return out
    values = values.astype(np.float64)
    if moments is None:
        np.clip(values, -_FLOAT32_MAX, _FLOAT32_MAX, out=values)
    else:
        if scale == "log":
            values = signed_log(values)
        values -= moments[0]
        values /= moments[1]
        np.clip(values, -_CLIP, _CLIP, out=values)
    if (missing := np.isnan(values)).any():
        values[missing] = 0
    return values


def bucketed(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Returns each value's bucket, or `MISSING` for NaN."""
    if compiled.active():
        from jagline.batches.encode import kernels

        out = np.empty(len(values), np.int32)
        kernels.bucketed(values, edges, out)
        return out
    return np.where(np.isnan(values), MISSING, np.searchsorted(edges, values))


def piecewise_linear(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Returns one input for each pair of adjacent knots, which rises from -0.5 to 0.5 between them.

    This is the encoding of Gorishniy et al. (2022). An input is 0 if the value is missing, or if its two knots are
    equal.
    """
    widths = np.diff(knots)
    ramps = (values[:, None].clip(knots[:-1], knots[1:]) - knots[:-1]) / np.where(widths > 0, widths, np.nan)
    return np.nan_to_num(ramps - 0.5).astype(np.float32)


def vectors(array: pa.Array, length: int) -> np.ndarray:
    """Returns a list column as a [rows, length] matrix. Longer lists are cut, and shorter ones are padded with NaN."""
    entries, kept, _ = ListCutter(length).cut(array)
    try:
        values = floats(entries)
    except BadValueError as error:
        error.row = row_of_entry(error.row, kept)
        raise
    if len(values) == len(array) * length:
        return values.reshape(len(array), length)
    matrix = np.full(len(array) * length, np.nan, values.dtype)
    matrix[ranges(np.arange(len(array)) * length, kept)] = values
    return matrix.reshape(len(array), length)
