"""Tallies of the IDs that found no row of their own."""

from dataclasses import dataclass


@dataclass
class IdCounts:
    ids: int = 0
    unseen: int = 0
    out_of_range: int = 0
    smallest: int | None = None  # of the integers out of range
    largest: int | None = None
    future: int = 0  # under a column of event times: the events dropped for being later than their row

    def add(self, other: "IdCounts") -> None:
        self.ids += other.ids
        self.unseen += other.unseen
        self.out_of_range += other.out_of_range
        self.future += other.future
        extremes = [
            value for value in (self.smallest, self.largest, other.smallest, other.largest) if value is not None
        ]
        self.smallest, self.largest = min(extremes, default=None), max(extremes, default=None)


def add_counts(total: dict[str, IdCounts], more: dict[str, IdCounts]) -> None:
    for column, counts in more.items():
        total.setdefault(column, IdCounts()).add(counts)
