"""Orders the background's columns so that common values go together about as often as they do in training.

Columns in random orders would make rows that are far from typical, such as a child with a pension. Only the shares
of pairs of broad groups are matched: ranges of a number, and frequent IDs. Those say nothing of a single row.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays

_FEWEST_SAMPLED_ROWS = 1000
_SMALLEST_GROUP_SHARE = 0.02
_RANGES = 4
_MOST_COLUMNS = 128
_SWEEPS = 3


def arranged(background: Mapping[str, pa.Array], sample: Mapping[str, pa.Array], ids: set[str]) -> dict[str, pa.Array]:
    """Returns columns of single values, each reordered. `ids` names those that hold keys, and not amounts."""
    names = list(background)[:_MOST_COLUMNS]
    if len(names) < 2 or len(sample[names[0]]) < _FEWEST_SAMPLED_ROWS:
        return dict(background)
    members = {name: _group_members(background[name], sample[name], name in ids) for name in names}
    in_background = {name: pair[0] for name, pair in members.items()}
    in_sample = np.concatenate([pair[1] for pair in members.values()], axis=1)
    pair_shares = in_sample.T @ in_sample / len(in_sample)
    column_of_group = np.repeat(names, [groups.shape[1] for groups in in_background.values()])

    columns = dict(background)
    for name in names * _SWEEPS:
        is_other = column_of_group != name
        others = np.concatenate(list(in_background.values()), axis=1)[:, is_other]
        order = _best_order(in_background[name], others, pair_shares[~is_other][:, is_other])
        in_background[name] = in_background[name][order]
        columns[name] = columns[name].take(order)
    return columns


def _group_members(background: pa.Array, sample: pa.Array, is_id: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns which group each value is in, as [rows, groups] of 0 and 1, for the background and for the sample."""
    values, present = arrays.numbers(pa.concat_arrays([background.view(sample.type), sample]))
    present = np.ones(len(values), bool) if present is None else present
    rows = len(background)
    if not is_id and present.any():
        edges = np.quantile(values[present], np.arange(1, _RANGES) / _RANGES, method="lower")
        values = np.searchsorted(np.unique(edges), values)
    groups = (values[:, None] == np.unique(values[:rows][present[:rows]])) & present[:, None]
    groups = np.column_stack([groups, ~present])
    groups = groups[:, groups[rows:].mean(0) >= _SMALLEST_GROUP_SHARE].astype(np.float32)
    return groups[:rows], groups[rows:]


def _best_order(groups: np.ndarray, other_groups: np.ndarray, wanted_shares: np.ndarray) -> np.ndarray:
    """Returns an order of one column's rows, from swapping two at a time while that brings the pairs' shares closer."""
    rows = len(groups)
    order = np.arange(rows)
    other_distances = _squared_distances(other_groups)
    for _ in range(rows):
        ordered = groups[order]
        excess = ordered.T @ other_groups - rows * wanted_shares
        overlap = ordered @ excess @ other_groups.T
        # The change in the sum of the squared excess, if the rows i and j swap their values.
        changes = 2 * (overlap + overlap.T - overlap.diagonal() - overlap.diagonal()[:, None])
        changes += _squared_distances(ordered) * other_distances
        first, second = divmod(int(changes.round(2).argmin()), rows)
        if changes[first, second].round(2) >= 0:
            break
        order[[first, second]] = order[[second, first]]
    return order


def _squared_distances(points: np.ndarray) -> np.ndarray:
    products = points @ points.T
    return np.asarray(products.diagonal() + products.diagonal()[:, None] - 2 * products)
