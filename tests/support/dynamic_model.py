"""A dynamic table as a plain dictionary, one ID at a time and in Python integers: the reference for the real one."""

from dataclasses import dataclass

import torch

MASK = 2**64 - 1
GOLDEN = 0x9E3779B97F4A7C15


def mix(value):
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & MASK
    return value ^ value >> 31


def salted(value, salt):
    return mix(value + (salt + 1) * GOLDEN & MASK)


@dataclass
class Row:
    recency: int
    values: dict  # "weight" and the optimizer state, each a vector


class DictionaryStore:
    """One rank's share. For several ranks, keep one per rank and route by `mix(id) % world_size`."""

    def __init__(self, spec, capacity, seed):
        self.spec = spec
        self.capacity = capacity
        self.seed = seed
        self.rows = {}
        self.removed = set()
        self.counters = {"lookups": 0, "hits": 0, "admitted": 0, "evicted": 0}

    def first_values(self, key):
        spec = self.spec
        (low, high) = self.spec.init_range
        weight = torch.zeros(spec.width)
        for column in range(spec.dim):
            bits = salted(salted(key, self.seed), column // 2) >> (40 if column % 2 else 8) & 0xFFFFFF
            weight[column] = low + (high - low) * (bits ^ 0x800000) / 2**24
        start = spec.optimizer.initial_accumulator
        state = {
            "sgd": {},
            "adagrad": {"squares": torch.full((spec.width,), start)},
            "rowwise_adagrad": {"row_squares": torch.full((1,), start)},
            "adam": {"mean": torch.zeros(spec.width), "variance": torch.zeros(spec.width)},
        }
        return {"weight": weight, **state[spec.optimizer.name]}

    def admits(self, key, step):
        return (salted(salted(key, self.seed) ^ MASK, step) >> 11) / 2**53 < self.spec.admit_probability

    def by_age(self):
        return sorted(self.rows, key=lambda key: (self.rows[key].recency, key))

    def remove(self, key):
        self.removed.add(key)
        return self.rows.pop(key)

    def lookup(self, keys, step, training):
        """The Row of each distinct ID, or None."""
        if training:
            self.counters["lookups"] += len(keys)
            unused = [key for key in self.by_age() if key not in keys]
            for key in sorted(keys, reverse=True):
                if key in self.rows:
                    self.rows[key].recency = step
                    self.counters["hits"] += 1
                elif self.admits(key, step) and (len(self.rows) < self.capacity or unused):
                    if len(self.rows) == self.capacity:
                        self.remove(unused.pop(0))
                        self.counters["evicted"] += 1
                    self.rows[key] = Row(step, self.first_values(key))
                    self.counters["admitted"] += 1
        return [self.rows.get(key) for key in keys]

    def load(self, rows):
        """Takes {id: Row}; beyond capacity the most recent rows stay."""
        before = set(self.rows)
        for key, row in rows.items():
            values = {name: value.clone() for name, value in row.values.items()}
            self.rows[key] = Row(row.recency, self.first_values(key) | values)
        for key in self.by_age()[: max(0, len(self.rows) - self.capacity)]:
            del self.rows[key]
        self.removed |= before - set(self.rows)

    def take_removed(self):
        removed = self.removed
        self.removed = set()
        return sorted(removed - set(self.rows))


def rows_of(chunks):
    """A store's chunks as {id: Row}, in their order."""
    rows = {}
    for chunk in chunks:
        for index, bits in enumerate(chunk["ids"].tolist()):
            assert bits & MASK not in rows
            values = {name: tensor[index] for name, tensor in chunk.items() if name not in ("ids", "recency")}
            rows[bits & MASK] = Row(int(chunk["recency"][index]), values)
    return rows


def assert_same_rows(actual, expected, atol=1e-6):
    """Compares two {id: Row}, whatever their order."""
    assert {key: row.recency for key, row in actual.items()} == {key: row.recency for key, row in expected.items()}
    assert all(actual[key].values.keys() == row.values.keys() for key, row in expected.items())
    for name in next(iter(expected.values())).values if expected else ():
        ours, theirs = (torch.stack([rows[key].values[name] for key in expected]) for rows in (actual, expected))
        assert torch.allclose(ours, theirs, atol=atol, rtol=1e-5), name
