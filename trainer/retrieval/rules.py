"""Applies a shop's rules to lists: `where`, `exclude` and `max_per`."""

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

# Takes the indices of some users, a list length, and the rows to choose from (None for all). Returns those users'
# lists.
Finder = Callable[[np.ndarray, int, np.ndarray | None], Candidates]
# The items that count against one limit of `max_per`: the index of the cap, and one value of its column.
_Group = tuple[int, Any]

_OPERATORS = ("min", "max", "not")
# Under `max_per`, each search fetches this many times the list's length, so that most lists need only one search.
_OVERFETCH = 4


@dataclass(frozen=True)
class ItemRules:
    """A caller's rules, evaluated against the inventory as it is now."""

    size: int  # the number of items in the inventory
    permitted: np.ndarray | None  # for each row, whether it may be recommended; None if all may
    caps: list[tuple[Attribute, int]]  # each column of `max_per`, and how many items of a list may share a value
    is_listed: bool  # whether the caller named the allowed items one by one

    @classmethod
    def of(
        cls,
        inventory: Inventory,
        allowed: np.ndarray | None = None,
        where: Mapping[str, Any] | None = None,
        exclude: Sequence[Any] | None = None,
        max_per: Mapping[str, int] | None = None,
    ) -> Self:
        """Checks and evaluates the rules.

        `allowed` holds rows of the inventory, and the other rules are as a caller writes them. Raises `UserError` for a
        rule that is wrong.
        """
        if not all(isinstance(rule, Mapping | None) for rule in (where, max_per)) or isinstance(exclude, str | bytes):
            raise UserError("`where` and `max_per` map columns to rules, and `exclude` is a list of items.")
        masks = [_where_mask(inventory, str(name), rule) for name, rule in (where or {}).items()]
        if allowed is not None:
            masks.append(_mask_of(allowed, len(inventory)))
        if exclude is not None and len(excluded := inventory.known_rows(exclude)):
            masks.append(~_mask_of(excluded, len(inventory)))
        for mask in masks[1:]:
            masks[0] &= mask
        caps = []
        for name, limit in (max_per or {}).items():
            if not isinstance(limit, int | np.integer) or isinstance(limit, bool) or limit < 1:
                raise UserError(f"`max_per` needs a whole number from 1 up for {name!r:.60}, not {limit!r:.60}.")
            if folded(str(name)) != folded(inventory.item_column):  # a cap on the item ID is always met
                caps.append((inventory.attribute(str(name), "`max_per`"), int(limit)))
        return cls(len(inventory), masks[0] if masks else None, caps, allowed is not None)

    def lists(self, find: Finder, users: int, k: int) -> Candidates:
        """Returns each user's best `k` items under the rules. A list is shorter only if they leave too few."""
        k = min(k, self.size)
        allowed = None if self.permitted is None else np.flatnonzero(self.permitted)
        if allowed is not None and not len(allowed):
            return Candidates.empty(users, k)
        if not self.caps:
            return find(np.arange(users), k, allowed)
        return self._capped_lists(find, users, k, allowed)

    def _capped_lists(self, find: Finder, users: int, k: int, allowed: np.ndarray | None) -> Candidates:
        """Searches once for all users, and then again for each user whose list the caps have left short."""
        fetched = min(_OVERFETCH * k, self.size)
        first_search = find(np.arange(users), fetched, allowed)
        groups = self._groups(first_search.items[first_search.items != NO_ITEM])
        lists = Candidates.empty(users, k)
        for user in range(users):
            chosen = _CappedList([limit for _, limit in self.caps], k)
            proposed = Candidates(first_search.items[user : user + 1], first_search.scores[user : user + 1])
            chosen.extend(proposed, groups)
            # A search that returns fewer items than were asked for has found all that there are.
            while len(chosen.items) < k and proposed.lengths[0] == fetched:
                remaining = self._rows_still_allowed(chosen)
                if not len(remaining):
                    break
                proposed = find(np.array([user]), fetched, remaining)
                chosen.extend(proposed, self._groups(proposed.items[proposed.items != NO_ITEM]))
            lists.items[user, : len(chosen.items)] = chosen.items
            # A later search may give higher scores than an earlier one, but scores must not rise along a list.
            lists.scores[user, : len(chosen.items)] = np.minimum.accumulate(chosen.scores)
        return lists

    def _groups(self, rows: np.ndarray) -> dict[int, list[_Group]]:
        """Returns the groups that each of these rows belongs to. A missing value is in no group."""
        rows = np.unique(rows)
        groups: dict[int, list[_Group]] = {row: [] for row in rows.tolist()}
        for number, (attribute, _) in enumerate(self.caps):
            for row, value in zip(groups, attribute.take(rows).to_pylist(), strict=True):
                values = set(value) if isinstance(value, list) else [value]
                groups[row] += [(number, entry) for entry in values if entry is not None and entry == entry]  # not NaN
        return groups

    def _rows_still_allowed(self, chosen: "_CappedList") -> np.ndarray:
        """Returns the permitted rows that are neither in the list nor in a group that it has filled."""
        permitted = np.ones(self.size, bool) if self.permitted is None else self.permitted.copy()
        permitted[chosen.items] = False
        for number, (attribute, limit) in enumerate(self.caps):
            if full := [value for (cap, value), count in chosen.counts.items() if cap == number and count >= limit]:
                permitted &= attribute.meets(Condition(refused=pa.array(full, attribute.value_type)), self.size)
        return np.flatnonzero(permitted)


class _CappedList:
    """Builds one user's list from items in order, and skips each item that would exceed a cap."""

    def __init__(self, caps: list[int], k: int) -> None:
        self.items: list[int] = []
        self.scores: list[float] = []
        self.counts: Counter[_Group] = Counter()
        self._caps = caps
        self._k = k

    def extend(self, proposed: Candidates, groups: Mapping[int, list[_Group]]) -> None:
        for item, score in zip(proposed.items[0].tolist(), proposed.scores[0].tolist(), strict=True):
            if item == NO_ITEM or len(self.items) == self._k:
                return
            if all(self.counts[group] < self._caps[group[0]] for group in groups[item]):
                self.counts.update(groups[item])
                self.items.append(item)
                self.scores.append(score)


def _mask_of(rows: np.ndarray, size: int) -> np.ndarray:
    mask = np.zeros(size, bool)
    mask[rows] = True
    return mask


def _where_mask(inventory: Inventory, name: str, rule: Any) -> np.ndarray:
    """Returns whether each row's value in the column `name` meets this rule of `where`."""
    operators = dict(rule) if isinstance(rule, Mapping) else {}
    for key in operators.keys() - set(_OPERATORS):
        raise UserError(
            f"`where` has the unknown key {key!r:.60} for {name!r:.60}. {suggestion(str(key)[:200], _OPERATORS)}"
        )
    bounds = [operators.get("min"), operators.get("max")]
    choices = None if isinstance(rule, Mapping) else _as_list(rule)
    refused = _as_list(operators["not"]) if "not" in operators else None
    try:
        if folded(name) != folded(inventory.item_column):
            attribute = inventory.attribute(name, "`where`")
            return attribute.meets(_condition(attribute, choices, refused, bounds), len(inventory))
        if bounds != [None, None]:
            raise BadValueError("IDs have no `min` or `max`.")
        mask = _mask_of(inventory.known_rows(choices if choices is not None else refused or []), len(inventory))
        return mask if choices is not None else ~mask
    except BadValueError as error:
        raise UserError(f"In `where`, for {name!r:.60}: {error.problem}") from None


def _condition(
    attribute: Attribute, choices: list[Any] | None, refused: list[Any] | None, bounds: list[Any]
) -> Condition:
    """Converts a rule's values to the column's own type. `bounds` holds its `min` and `max`."""
    if is_text(attribute.value_type) and bounds != [None, None]:
        raise BadValueError("the column holds text, which has no `min` or `max`.")

    def read(values: list[Any] | None) -> pa.Array | None:
        return None if values is None else attribute.read(values, as_entries=True)

    lowest, highest = (None if bound is None else attribute.read([bound], as_entries=True)[0] for bound in bounds)
    return Condition(read(choices), read(refused), lowest, highest)


def _as_list(rule: Any) -> list[Any]:
    return list(rule) if isinstance(rule, list | tuple | set | frozenset | np.ndarray) else [rule]
