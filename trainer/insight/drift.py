"""How a column differs between two sets of rows."""

from typing import Any

import numpy as np

from jagline.batches.encode.ids import hashed_rows
from jagline.trainer.diagnosis.survey import Survey, Values

_BINS = 10
_TOP_IDS = 20
_DRIFTED = 0.1  # the customary line for a moderate shift


def stability_index(before: np.ndarray, after: np.ndarray) -> tuple[float, float]:
    """Returns the population stability index of two samples of bin numbers, and a level that chance rarely exceeds."""
    bin_count = max(before.max(), after.max()) + 1
    counts = np.stack([np.bincount(bins, minlength=bin_count) for bins in (before, after)])
    smoothed = counts[:, counts.any(0)] + 0.5
    first, second = smoothed / smoothed.sum(1, keepdims=True)
    # Without drift the index is chi-squared, scaled by the samples' sizes.
    freedom = len(first) - 1
    noise = (freedom + 4 * (2 * freedom) ** 0.5) * (1 / len(before) + 1 / len(after))
    return float(((second - first) * np.log(second / first)).sum()), noise


def column_drift(reference: Survey, other: Survey, column: str, ordered: bool, is_id: bool) -> dict[str, Any]:
    """Returns how a column of `reference` differs in `other`. `ordered` says whether its values are amounts."""
    other_spelling = other.source.require(column)
    before = reference.values(column)
    after = other.values(other_spelling)
    binnings = [_binned_values(before, after, ordered)]
    if before.lengths is not None and after.lengths is not None:
        binnings.append(_binned_numbers(*(values.real_lengths().astype(np.float64) for values in (before, after))))
    indices = [stability_index(*bins) for bins in binnings if all(map(len, bins))]
    drifted = any(index > max(_DRIFTED, noise) for index, noise in indices)

    profile = reference.columns[column]
    unseen_share = None
    if is_id and profile.counter is not None and after.present.any():
        keys, counts = profile.counter.counts()
        unseen_share = float(np.isin(after.keys[after.present], keys, invert=True).mean())
        if profile.counter.exact and profile.values:
            # Bins miss a turnover among very many IDs. Without one, new IDs come as often as IDs were met just once.
            expected_share = np.count_nonzero(counts == 1) / profile.values
            noise = 2 / min(profile.rows, len(other.sample)) ** 0.5
            drifted |= bool(unseen_share - expected_share > _DRIFTED + noise)
    other_profile = other.columns[other_spelling]
    counted_all = profile.counter is not None and profile.counter.exact and reference.rows == reference.source.rows
    return {
        "psi": max((index for index, _ in indices), default=None),
        "drifted": drifted,
        "null_share": other_profile.nulls / other_profile.rows if other_profile.rows else None,
        "unseen_share": unseen_share,
        # IDs that were not read, or too rare to be kept in the count, pass for unseen.
        "unseen_exact": counted_all,
    }


def _binned_values(before: Values, after: Values, ordered: bool) -> tuple[np.ndarray, ...]:
    """Returns each side's bin numbers: deciles for amounts, or else the frequent IDs and hashes of the others."""
    if ordered and (first := before.numbers()) is not None and (second := after.numbers()) is not None:
        return _binned_numbers(first, second)
    # The frequent IDs are chosen on both sides. Those of one side are partly there by luck, and would seem to fade.
    keys, codes = np.unique(np.concatenate([before.keys, after.keys]), return_inverse=True)
    present = np.concatenate([before.present, after.present])
    counts = np.bincount(codes[present], minlength=len(keys))
    top = np.argsort(-counts, kind="stable")[:_TOP_IDS]
    bins = _TOP_IDS + hashed_rows(keys, _TOP_IDS)
    bins[top] = np.arange(len(top))
    return tuple(np.split(np.where(present, bins[codes], 2 * _TOP_IDS), [len(before.keys)]))


def _binned_numbers(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, ...]:
    """Bins by the deciles of `before`. Each edge is a bin too, so that a frequent 0 hides nothing beside it."""
    known = before[~np.isnan(before)]
    edges = np.unique(np.quantile(known, np.arange(1, _BINS) / _BINS, method="lower")) if len(known) else known
    return tuple(
        np.where(np.isnan(values), 2 * _BINS, np.searchsorted(edges, values) + np.searchsorted(edges, values, "right"))
        for values in (before, after)
    )
