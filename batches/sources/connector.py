"""The seam for a kind of data location, such as files, frames or a table format."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jagline.batches.sources.files import redact
from jagline.configs.contract import Contract
from jagline.configs.text import TextConfig

if TYPE_CHECKING:
    from jagline.batches.sources.condition import Condition

# What names one state of a table, such as {"version": 12}.
Snapshot = dict[str, int]


@dataclass(frozen=True)
class ReadOptions:
    """A connector that has snapshots must follow `snapshot`. It may use the others, or leave them."""

    snapshot: Snapshot | None = None  # None: the newest
    condition: "Condition | None" = None  # to leave out files early. The rows are filtered afterwards in any case
    text: TextConfig = field(default_factory=TextConfig)
    text_columns: Collection[str] = ()  # these stay strings, even where every value looks like a number
    contract: Contract = field(default_factory=Contract)
    every_row: bool = False  # whether a text row of empty cells counts


class Connector(ABC):
    """Opens one location. Each rank makes its own, and all must give the same rows in the same order."""

    def __init__(self, location: Any) -> None:
        self.location = location

    @classmethod
    def claims(cls, location: Any) -> bool:
        """Whether a location is this connector's, although it does not start with the connector's name and `://`."""
        return False

    @property
    def identity(self) -> str:
        """What a run stores the snapshot under. A table's own ID is best, as it lasts when the table moves."""
        return redact(self.location)

    def newest(self) -> Snapshot | None:
        """The snapshot for a new run to pin, or None if there is nothing to pin."""
        return None

    def check_exists(self) -> None:  # noqa: B027 (`open` finds out in any case)
        """Raises `UserError` early for a wrong location, if that is far cheaper than opening it."""

    @abstractmethod
    def open(self, options: ReadOptions) -> Any:
        """Returns a `Source`, or rows to hold in memory: Arrow data, a DataFrame or a list of dicts."""
