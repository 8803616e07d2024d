"""Warns when rows have far more unseen or missing values than the validation rows had. Imports no torch."""

import logging
import math
from collections.abc import Mapping

from jagline.batches.encode.counts import IdCounts

log = logging.getLogger("jagline")

Shares = dict[str, dict[str, list[int]]]  # by kind and then by column: how many, and out of how many

_LARGE_RISE = 0.2
_SMALL_RISE = 0.05
_FACTOR = 3
_ERRORS = 4
_SHOWN = 10


def shares_of(counts: Mapping[str, IdCounts]) -> Shares:
    return {
        "unseen": {column: [own.unseen + own.out_of_range, own.ids] for column, own in counts.items() if own.ids},
        "missing": {column: [own.missing, own.rows] for column, own in counts.items() if own.rows},
    }


def warn_of_shift(usual: Shares | None, counts: Mapping[str, IdCounts], where: str) -> None:
    found = []
    for kind, columns in shares_of(counts).items():
        for column, (count, total) in columns.items():
            if (before := (usual or {}).get(kind, {}).get(column)) is None:
                continue
            share = count / total
            normal = before[0] / before[1]
            pooled = (count + before[0]) / (total + before[1])
            noise = _ERRORS * math.sqrt(max(pooled * (1 - pooled), 0) * (1 / total + 1 / before[1]))
            if share - normal > max(min(_LARGE_RISE, _SMALL_RISE + (_FACTOR - 1) * normal), noise):
                found.append(f"{column} is {share:.0%} {kind}, against {normal:.0%}")
    if found and log.isEnabledFor(logging.INFO):
        more = f"; and {len(found) - _SHOWN} more" * (len(found) > _SHOWN)
        log.warning(
            "%s differs from the validation rows: %s%s. Check how those columns are made, or train on newer rows.",
            where,
            "; ".join(found[:_SHOWN]),
            more,
        )


def report_out_of_range(counts: Mapping[str, IdCounts], where: str) -> None:
    found = [
        f"{column}: {tally.out_of_range:,}"
        + (f" (from {tally.smallest} to {tally.largest})" if tally.smallest is not None else "")
        for column, tally in counts.items()
        if tally.out_of_range
    ]
    if found and log.isEnabledFor(logging.INFO):
        log.warning("IDs out of range in %s were treated as missing. %s.", where, "; ".join(found))
    late = [f"{column}: {tally.future:,}" for column, tally in counts.items() if tally.future]
    if late and log.isEnabledFor(logging.INFO):
        log.warning(
            "Events later than their row's time in %s were dropped. %s. If that is the wrong time, set data.time.",
            where,
            "; ".join(late),
        )
