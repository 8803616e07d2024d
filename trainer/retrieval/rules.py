"""A shop's rules for its lists: `where`, `exclude` and `max_per`."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError, is_text
from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.contract import folded
from jagline.trainer.retrieval.attributes import Attribute, Condition
from jagline.trainer.retrieval.inventory import Inventory
from jagline.trainer.retrieval.lists import NO_ITEM, Candidates

# Given the numbers of some users, a length, and the only rows to choose from or None: those users' lists.
Finder = Callable[[np.ndarray, int, np.ndarray | None], Candidates]

_OPERATORS = ("min", "max", "not")
_SPARE_CANDIDATES = 4  # per place of a list under `max_per`, so that most lists need one search


@dataclass(frozen=True)
class ItemRules:
    """Rules, held against the items as they are now."""

    size: int  # of the inventory
    permitted: np.ndarray | None  # for each row, whether it may be recommended. None: all may
    caps: list[tuple[Attribute, int]]
    is_listed: bool  # whether the caller has listed the allowed items

    @classmethod
    def of(
        cls,
        inventory: Inventory,
        allowed: np.ndarray | None = None,
        where: Mapping[str, Any] | None = None,
        exclude: Sequence[Any] | None = None,
        max_per: Mapping[str, int] | None = None,
    ) -> Self:
        """`allowed` are rows, and the rest is as a caller writes it. Raises `UserError` for a rule that is wrong."""
        if not all(isinstance(rule, Mapping | None) for rule in (where, max_per)) or isinstance(exclude, str | bytes):
            raise UserError("`where` and `max_per` map columns to rules, and `exclude` is a list of items.")
        marks = [_meeting(inventory, str(name), rule) for name, rule in (where or {}).items()]
        if allowed is not None:
            marks.append(_marked(allowed, len(inventory)))
        if exclude is not None and len(excluded := inventory.known_rows(exclude)):
            marks.append(~_marked(excluded, len(inventory)))
        for others in marks[1:]:
            marks[0] &= others
        caps = []
        for name, most in (max_per or {}).items():
            if not isinstance(most, int | np.integer) or isinstance(most, bool) or most < 1:
                raise UserError(f"`max_per` needs a whole number from 1 up for {name!r:.60}, not {most!r:.60}.")
            if folded(str(name)) != folded(inventory.item_column):  # no list has an item twice anyway
                caps.append((inventory.attribute(str(name), "`max_per`"), int(most)))
        return cls(len(inventory), marks[0] if marks else None, caps, allowed is not None)

    def lists(self, find: Finder, users: int, k: int) -> Candidates:
        """Each user's best `k` items under the rules. A list is shorter only where they leave too few."""
        k = min(k, self.size)
        allowed = None if self.permitted is None else np.flatnonzero(self.permitted)
        if allowed is not None and not len(allowed):
            return Candidates.empty(users, k)
        if not self.caps:
            return find(np.arange(users), k, allowed)
        wanted = min(_SPARE_CANDIDATES * k, self.size)
        first = find(np.arange(users), wanted, allowed)
        groups = self._groups(first.items[first.items != NO_ITEM])
        found = Candidates.empty(users, k)
        for user in range(users):
            chosen = _CappedList([most for _, most in self.caps], k)
            proposed = Candidates(first.items[user : user + 1], first.scores[user : user + 1])
            chosen.extend(proposed, groups)
            while len(chosen.items) < k and proposed.lengths[0] == wanted and len(rest := self._still_open(chosen)):
                proposed = find(np.array([user]), wanted, rest)
                chosen.extend(proposed, self._groups(proposed.items[proposed.items != NO_ITEM]))
            found.items[user, : len(chosen.items)] = chosen.items
            # A later search has other candidates, against which its scores may be higher.
            found.scores[user, : len(chosen.items)] = np.minimum.accumulate(chosen.scores)
        return found

    def _groups(self, rows: np.ndarray) -> dict[int, list[tuple[int, Any]]]:
        """By row, the number of a cap with each value that the item has in its column."""
        rows = np.unique(rows)
        groups: dict[int, list[tuple[int, Any]]] = {row: [] for row in rows.tolist()}
        for number, (attribute, _) in enumerate(self.caps):
            for row, value in zip(groups, attribute.take(rows).to_pylist(), strict=True):
                values = set(value) if isinstance(value, list) else [value]
                groups[row] += [(number, entry) for entry in values if entry is not None and entry == entry]
        return groups

    def _still_open(self, chosen: "_CappedList") -> np.ndarray:
        """The rows that the list could still take."""
        permitted = np.ones(self.size, bool) if self.permitted is None else self.permitted.copy()
        permitted[chosen.items] = False
        for number, (attribute, most) in enumerate(self.caps):
            if full := [value for (cap, value), count in chosen.counts.items() if cap == number and count >= most]:
                permitted &= attribute.meets(Condition(refused=pa.array(full, attribute.value_type)), self.size)
        return np.flatnonzero(permitted)


class _CappedList:
    """Takes items in order, and passes over each that would be one too many of its kind."""

    def __init__(self, caps: list[int], k: int) -> None:
        self.items: list[int] = []
        self.scores: list[float] = []
        self.counts: Counter[tuple[int, Any]] = Counter()
        self._caps = caps
        self._k = k

    def extend(self, proposed: Candidates, groups: Mapping[int, list[tuple[int, Any]]]) -> None:
        for item, score in zip(proposed.items[0].tolist(), proposed.scores[0].tolist(), strict=True):
            if item == NO_ITEM or len(self.items) == self._k:
                return
            if all(self.counts[group] < self._caps[group[0]] for group in groups[item]):
                self.counts.update(groups[item])
                self.items.append(item)
                self.scores.append(score)


def _marked(rows: np.ndarray, size: int) -> np.ndarray:
    marks = np.zeros(size, bool)
    marks[rows] = True
    return marks


def _meeting(inventory: Inventory, name: str, rule: Any) -> np.ndarray:
    """For each row, whether its value in this column meets the rule."""
    operators = dict(rule) if isinstance(rule, Mapping) else {}
    for key in operators.keys() - set(_OPERATORS):
        raise UserError(
            f"`where` has the unknown key {key!r:.60} for {name!r:.60}. {suggestion(str(key)[:200], _OPERATORS)}"
        )
    bounds = [operators.get("min"), operators.get("max")]
    choices = None if isinstance(rule, Mapping) else _listed(rule)
    refused = _listed(operators["not"]) if "not" in operators else None
    try:
        if folded(name) != folded(inventory.item_column):
            attribute = inventory.attribute(name, "`where`")
            return attribute.meets(_condition(attribute, choices, refused, bounds), len(inventory))
        if bounds != [None, None]:
            raise BadValueError("IDs have no `min` or `max`.")
        marks = _marked(inventory.known_rows(choices if choices is not None else refused or []), len(inventory))
        return marks if choices is not None else ~marks
    except BadValueError as error:
        raise UserError(f"In `where`, for {name!r:.60}: {error.problem}") from None


def _condition(
    attribute: Attribute, choices: list[Any] | None, refused: list[Any] | None, bounds: list[Any]
) -> Condition:
    if is_text(attribute.value_type) and bounds != [None, None]:
        raise BadValueError("the column holds text, which has no `min` or `max`.")
    lowest, highest = (None if bound is None else attribute.read([bound], as_entries=True)[0] for bound in bounds)
    wanted, unwanted = (
        None if values is None else attribute.read(values, as_entries=True) for values in (choices, refused)
    )
    return Condition(wanted, unwanted, lowest, highest)


def _listed(rule: Any) -> list[Any]:
    return list(rule) if isinstance(rule, list | tuple | set | frozenset | np.ndarray) else [rule]
