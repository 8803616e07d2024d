"""How a column differs between two sets of rows."""

from typing import Any

import numpy as np

from jagline.batches.encode.ids import hashed_rows
from jagline.trainer.diagnosis.survey import Survey, Values

_BINS = 10
_TOP_IDS = 20
_DRIFTED = 0.1  # the customary line for a moderate shift


def stability_index(before: np.ndarray, after: np.ndarray) -> tuple[float, float]:
    """The population stability index of two samples of bin numbers, and a level that chance rarely exceeds."""
    counts = np.stack([np.bincount(bins, minlength=max(before.max(), after.max()) + 1) for bins in (before, after)])
    smoothed = counts[:, counts.any(0)] + 0.5
    first, second = smoothed / smoothed.sum(1, keepdims=True)
    # Without drift it is chi-squared, scaled by the samples' sizes.
    freedom = len(first) - 1
    noise = (freedom + 4 * (2 * freedom) ** 0.5) * (1 / len(before) + 1 / len(after))
    return float(((second - first) * np.log(second / first)).sum()), noise


def column_drift(ours: Survey, theirs: Survey, column: str, other: str, ordered: bool, ids: bool) -> dict[str, Any]:
    """`other` is the column's spelling in `theirs`. `ordered`: whether the values are amounts."""
    before = ours.values(column)
    after = theirs.values(other)
    pairs = [_binned_values(before, after, ordered)]
    if before.lengths is not None and after.lengths is not None:
        pairs.append(_binned_numbers(*(values.real_lengths().astype(np.float64) for values in (before, after))))
    indices = [stability_index(*pair) for pair in pairs if all(map(len, pair))]
    here = ours.columns[column]
    there = theirs.columns[other]
    unseen = None
    drifted = any(index > max(_DRIFTED, noise) for index, noise in indices)
    if ids and here.counter is not None and after.present.any():
        keys, counts = here.counter.counts()
        unseen = float(np.isin(after.keys[after.present], keys, invert=True).mean())
        if here.counter.exact and here.values:
            # Bins miss a turnover among very many IDs. Without one, new IDs come as often as IDs were met just once.
            expected = np.count_nonzero(counts == 1) / here.values
            drifted |= bool(unseen - expected > _DRIFTED + 2 / min(here.rows, len(theirs.sample)) ** 0.5)
    return {
        "psi": max((index for index, _ in indices), default=None),
        "drifted": drifted,
        "null_share": there.nulls / there.rows if there.rows else None,
        "unseen_share": unseen,
        # IDs that were not read, or too rare to be kept in the count, pass for unseen.
        "unseen_exact": here.counter is not None and here.counter.exact and ours.rows == ours.source.rows,
    }


def _binned_values(before: Values, after: Values, ordered: bool) -> tuple[np.ndarray, ...]:
    if ordered and (first := before.numbers()) is not None and (second := after.numbers()) is not None:
        return _binned_numbers(first, second)
    # Chosen on both sides, as the top IDs of one side alone are partly there by luck, and seem to fade in the other.
    keys, codes = np.unique(np.concatenate([before.keys, after.keys]), return_inverse=True)
    present = np.concatenate([before.present, after.present])
    counts = np.bincount(codes[present], minlength=len(keys))
    top = np.argsort(-counts, kind="stable")[:_TOP_IDS]
    bins = _TOP_IDS + hashed_rows(keys, _TOP_IDS)
    bins[top] = np.arange(len(top))
    return tuple(np.split(np.where(present, bins[codes], 2 * _TOP_IDS), [len(before.keys)]))


def _binned_numbers(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, ...]:
    """The deciles of `before`. An edge is a bin of its own, so a frequent value such as 0 hides nothing beside it."""
    known = before[~np.isnan(before)]
    edges = np.unique(np.quantile(known, np.arange(1, _BINS) / _BINS, method="lower")) if len(known) else known
    return tuple(
        np.where(np.isnan(values), 2 * _BINS, np.searchsorted(edges, values) + np.searchsorted(edges, values, "right"))
        for values in (before, after)
    )
