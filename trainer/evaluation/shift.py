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
    """Returns each column's counts of unseen and missing values, as a run stores them."""
    unseen = {column: [tally.unseen + tally.out_of_range, tally.ids] for column, tally in counts.items() if tally.ids}
    missing = {column: [tally.missing, tally.rows] for column, tally in counts.items() if tally.rows}
    return {"unseen": unseen, "missing": missing}


def warn_of_shift(usual: Shares | None, counts: Mapping[str, IdCounts], where: str) -> None:
    """Logs a warning if the rows called `where` have clearly more unseen or missing values than is `usual`."""
    if not usual or not log.isEnabledFor(logging.INFO):
        return
    clauses = []
    for kind, columns in shares_of(counts).items():
        for column, (count, total) in columns.items():
            if column not in usual.get(kind, {}):
                continue
            usual_count, usual_total = usual[kind][column]
            if _has_clearly_risen(usual_count, usual_total, count, total):
                clauses.append(f"{column} is {count / total:.0%} {kind}, against {usual_count / usual_total:.0%}")
    if len(clauses) > _SHOWN:
        clauses[_SHOWN:] = [f"and {len(clauses) - _SHOWN} more"]
    if clauses:
        log.warning(
            "%s differs from the validation rows: %s. Check how those columns are made, or train on newer rows.",
            where,
            "; ".join(clauses),
        )


def _has_clearly_risen(usual_count: int, usual_total: int, count: int, total: int) -> bool:
    """Returns whether a share has risen both by more than chance explains and by enough to matter."""
    usual_share = usual_count / usual_total
    pooled_share = (count + usual_count) / (total + usual_total)
    noise = _ERRORS * math.sqrt(max(pooled_share * (1 - pooled_share), 0) * (1 / total + 1 / usual_total))
    rise_that_matters = min(_LARGE_RISE, _SMALL_RISE + (_FACTOR - 1) * usual_share)
    return count / total - usual_share > max(rise_that_matters, noise)


def report_out_of_range(counts: Mapping[str, IdCounts], where: str) -> None:
    """Logs a warning about IDs that were out of range, and another about events later than their row."""
    if not log.isEnabledFor(logging.INFO):
        return
    out_of_range = []
    for column, tally in counts.items():
        if tally.out_of_range:
            extremes = "" if tally.smallest is None else f" (from {tally.smallest} to {tally.largest})"
            out_of_range.append(f"{column}: {tally.out_of_range:,}{extremes}")
    if out_of_range:
        log.warning("IDs out of range in %s were treated as missing. %s.", where, "; ".join(out_of_range))
    late = [f"{column}: {tally.future:,}" for column, tally in counts.items() if tally.future]
    if late:
        log.warning(
            "Events later than their row's time in %s were dropped. %s. If that is the wrong time, set data.time.",
            where,
            "; ".join(late),
        )
