"""What a job has found out about its data before it trains."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

_MOST_LISTED = 5
_TITLES = {"valid": "validation", "test": "test"}


class Caveat(NamedTuple):
    clause: str  # the words that are shown beside the figures
    serious: bool = True  # whether it is also worth a warning before training


@dataclass
class Findings:
    leaks: dict[str, str] = field(default_factory=dict)  # by column, how it gives a label away
    caveats: dict[str, list[Caveat]] = field(default_factory=dict)  # by split, why its figures may flatter the model

    @classmethod
    def from_dict(cls, sent: dict[str, Any]) -> Self:
        caveats = {split: [Caveat(*fields) for fields in entries] for split, entries in sent["caveats"].items()}
        return cls(sent["leaks"], caveats)

    def warnings(self) -> Iterator[str]:
        for column, finding in list(self.leaks.items())[:_MOST_LISTED]:
            yield f"{finding} If it is not known when you predict, leave it out with data.ignore={column}."
        if len(self.leaks) > _MOST_LISTED:
            yield f"{len(self.leaks) - _MOST_LISTED} more columns may leak a label. `jagline inspect` lists them."
        for name, caveats in self.caveats.items():
            for caveat in caveats:
                if caveat.serious:
                    yield f"The {_TITLES[name]} figures will flatter the model: {caveat.clause}."
