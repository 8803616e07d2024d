"""The extension point for a kind of data location, such as files, frames or a table format."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jagline.batches.sources.files import redact
from jagline.configs.contract import Contract
from jagline.configs.text import TextConfig

if TYPE_CHECKING:
    from jagline.batches.sources.condition import Condition

# A snapshot names one state of a table, such as {"version": 12}.
Snapshot = dict[str, int]


@dataclass(frozen=True)
class ReadOptions:
    """What `Connector.open` is given. A connector that has snapshots must obey `snapshot`, and may ignore the rest.

    Attributes:
        snapshot: An earlier result of `Connector.newest` to read the data at, or None for the newest.
        condition: The condition of `data.where`, for leaving out files early. Rows are filtered afterwards in any case.
        text: The settings of `data.text`.
        text_columns: The columns that must stay strings, even if every value looks like a number.
        contract: The rules by which a trained model reads its columns.
        every_row: Whether a row of text whose cells are all empty counts as a row.

    Example:
        ```python
        from jagline.batches import Connector, ReadOptions

        VERSIONS = [[{"item_id": 1, "label": 0}], [{"item_id": 1, "label": 1}]]


        class Versioned(Connector):
            def newest(self):
                return {"version": len(VERSIONS) - 1}

            def open(self, options):
                return VERSIONS[(options.snapshot or self.newest())["version"]]


        assert Versioned("versioned://").open(ReadOptions(snapshot={"version": 0})) == VERSIONS[0]
        ```
    """

    snapshot: Snapshot | None = None
    condition: "Condition | None" = None
    text: TextConfig = field(default_factory=TextConfig)
    text_columns: Collection[str] = ()
    contract: Contract = field(default_factory=Contract)
    every_row: bool = False


class Connector(ABC):
    """Opens one data location. Subclass it to read from a new kind of place.

    Only `open` is required. Each rank makes a connector for itself, and all must get the same rows in the same order. A
    location names its connector as `module:Class://...`, or as `NAME://...` after `SOURCES.register(NAME)`.

    Args:
        location: The location as the user gave it, with its scheme.

    Example:
        ```python
        from jagline.batches import Connector, ReadOptions


        class Counting(Connector):
            def open(self, options):
                rows = int(self.location.partition("://")[2])
                return [{"item_id": number, "label": number % 2} for number in range(rows)]


        assert len(Counting("counting://100").open(ReadOptions())) == 100
        ```
    """

    def __init__(self, location: Any) -> None:
        self.location = location

    @classmethod
    def claims(cls, location: Any) -> bool:
        """Returns whether this connector should open a location that does not start with its name and `://`."""
        return False

    @property
    def identity(self) -> str:
        """The name under which a run stores its snapshot. A table's ID is best, since it survives moving the table."""
        return redact(self.location)

    def newest(self) -> Snapshot | None:
        """Returns the data's current snapshot for a new run to pin, or None if the data has no snapshots."""
        return None

    def check_exists(self) -> None:  # noqa: B027 (`open` finds out in any case)
        """Raises `UserError` early for a wrong location. Implement it only if that is far cheaper than `open`."""

    @abstractmethod
    def open(self, options: ReadOptions) -> Any:
        """Opens the location.

        Args:
            options: The snapshot to read, and hints on how to read it.

        Returns:
            A `Source`, or rows to hold in memory: Arrow data, a DataFrame or a list of dicts.
        """
