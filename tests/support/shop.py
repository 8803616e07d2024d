"""An item table with every kind of column, random rules on it, and those rules in plain Python."""

import datetime
from collections import Counter

import numpy as np

from support.retrieval import ITEMS

_VALUES = {
    "category": ["a", "b", "c", "d", "e", "f", None],
    "in_stock": [True, True, False, None],
    "price": [9.99, 19.99, 20.1, 35.0, 70.1, 99.5, None],
    "stars": [1, 2, 3, 4, 5, None],
    "tags": [[], ["x"], ["y"], ["x", "z"], ["y", "z", "z"], None],
}


def _pick(random, values):
    return values[random.integers(len(values))]


def item_rows():
    random = np.random.default_rng(1)
    return [
        {"what": f"i{item}", "since": datetime.datetime(2024, 1, 1 + item % 28)}
        | {column: _pick(random, values) for column, values in _VALUES.items()}
        for item in range(ITEMS)
    ]


def random_cell(random):
    column = _pick(random, list(_VALUES))
    return {column: _pick(random, _VALUES[column] + {"stars": [2.5], "category": ["g"]}.get(column, []))}


def random_rules(random):
    conditions = [
        ("category", _pick(random, _VALUES["category"])),
        ("category", ["a", "b", "c", "g", "zz", None][: random.integers(7)]),
        ("category", {"not": ["a", None][: random.integers(3)]}),
        ("in_stock", True),
        ("price", {"max": _pick(random, [19.99, 20.1, 70.1])}),
        ("price", {"min": 19.99, "not": 35}),
        ("stars", {"min": 1.5, "max": 4}),
        ("stars", [1, 2, 2.5, 3, 4, 7]),
        ("tags", _pick(random, ["x", ["y", "z"], None])),
        ("tags", {"not": "z"}),
        ("what", {"not": ["i3", "i4"]}),
    ]
    return {
        "where": dict(_pick(random, conditions) for _ in range(random.integers(3))),
        "exclude": [f"i{item}" for item in random.integers(ITEMS + 5, size=random.integers(6))],
        "max_per": {
            _pick(random, ["category", "tags", "in_stock", "stars"]): int(random.integers(1, 3))
            for _ in range(random.integers(3))
        },
    }


def _entries(value):
    return (value or [None]) if isinstance(value, list) else [value]


def _meets(value, rule):
    if not isinstance(rule, dict):
        return any(entry in (rule if isinstance(rule, list) else [rule]) for entry in _entries(value))
    if "not" in rule and _meets(value, rule["not"]):
        return False
    ranged = "min" in rule or "max" in rule
    return not ranged or (value is not None and rule.get("min", value) <= value <= rule.get("max", value))


def breaks(chosen, items, rules):
    """Whether a list breaks a rule. `items` has each item's row."""
    for column, most in rules.get("max_per", {}).items():
        counts = Counter(entry for item in chosen for entry in set(_entries(items[item][column])) - {None})
        if max(counts.values(), default=0) > most:
            return True
    conditions = rules.get("where", {}).items()
    met = all(_meets(items[item][column], rule) for item in chosen for column, rule in conditions)
    return not met or bool(set(chosen) & set(rules.get("exclude", [])))
