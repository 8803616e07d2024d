"""Records of which rank was given which rows, and receipts for what became of these rows."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, Self

FORMAT = 1


@dataclass(frozen=True)
class Microshard:
    """A range of one file's rows.

    Attributes:
        file: The file's name.
        first_row: The number of the first row within the file, counted from 0.
        rows: The number of rows.

    Example:
        ```python
        from jagline.batches import Microshard

        second_thousand = Microshard("day1.parquet", first_row=1000, rows=1000)
        ```
    """

    file: str
    first_row: int
    rows: int


# A microshard may also be known by nothing but a name or a number.
MicroshardLike = Microshard | str | int


@dataclass(frozen=True, init=False)
class AssignmentLease:
    """The microshards of one shuffle window, as given to one peer.

    Args:
        lease_id: The lease's name, such as `epoch-0/lease-3`.
        peer_id: The name of the rank or worker that holds the lease.
        microshards: Each is a `Microshard`, or any name or number that identifies one.

    Example:
        ```python
        from jagline.batches import AssignmentLease, Microshard

        lease = AssignmentLease("epoch-0/lease-0", "rank-0", [Microshard("day1.parquet", 0, 1000)])
        assert lease.microshards[0].rows == 1000
        ```
    """

    lease_id: str
    peer_id: str
    microshards: tuple[MicroshardLike, ...]

    def __init__(self, lease_id: str, peer_id: str, microshards: Iterable[MicroshardLike]) -> None:
        # A frozen dataclass refuses plain assignment.
        vars(self).update(lease_id=lease_id, peer_id=peer_id, microshards=tuple(microshards))


class WorkDisposition(StrEnum):
    """What became of a receipt's rows.

    Attributes:
        ACCEPTED: The rows were trained on, and are part of a committed checkpoint.
        SKIPPED: The rows were unreadable, and were passed over as `data.on_error=skip` asks.

    Example:
        ```python
        from jagline.batches import DataReceiptBuilder, WorkDisposition

        assert DataReceiptBuilder.skipped(100).disposition is WorkDisposition.SKIPPED
        ```
    """

    ACCEPTED = "accepted"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class DataReceipt:
    """A record of the work that one peer did on one lease. `DataReceiptBuilder` makes it.

    Attributes:
        lease_id: The lease's name.
        peer_id: The name of the rank or worker that did the work.
        completed_at: When the work ended.
        microshards: The lease's microshards.
        examples_processed: The number of rows trained on, or skipped.
        tokens_processed: The number of IDs looked up.
        disposition: Whether the rows were trained on or skipped.
        offsets: The half-open range of the lease's rows that the receipt covers, or None for all of them.
        receipt_id: The SHA-256 of `canonical_bytes()`, in hexadecimal.

    Example:
        ```python
        from jagline.batches import AssignmentLease, DataReceipt, DataReceiptBuilder

        lease = AssignmentLease("epoch-0/lease-0", "rank-0", ["day1.parquet"])
        stored = DataReceiptBuilder.accepted(1000, 26000).build(lease, "2025-01-01T00:00:00Z").to_dict()
        assert DataReceipt.from_dict(stored).receipt_id == stored["receipt_id"]  # so it has not been edited
        ```
    """

    lease_id: str
    peer_id: str
    completed_at: datetime
    microshards: tuple[MicroshardLike, ...]
    examples_processed: int
    tokens_processed: int
    disposition: WorkDisposition
    offsets: tuple[int, int] | None = None
    receipt_id: str = field(init=False)

    def __post_init__(self) -> None:
        vars(self)["receipt_id"] = hashlib.sha256(self.canonical_bytes()).hexdigest()

    def canonical_bytes(self) -> bytes:
        """Returns the bytes that `receipt_id` hashes: JSON in ASCII, with sorted keys, no spaces, and the
        time in UTC.
        """
        return json.dumps(self._content(), sort_keys=True, separators=(",", ":")).encode("ascii")

    def to_dict(self) -> dict[str, Any]:
        """Returns the receipt with its ID, in a form that can be stored as JSON."""
        return {"receipt_id": self.receipt_id, **self._content()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Rebuilds a receipt from the result of `to_dict`.

        The ID is computed again, so it differs from the stored ID if the content was edited.

        Raises:
            ValueError: If the format is unknown, or a count is not a whole number of 0 or more.
        """
        if stored["format"] != FORMAT:
            raise ValueError(f"unknown receipt format {stored['format']!r}")
        return cls(
            stored["lease_id"],
            stored["peer_id"],
            _utc(stored["completed_at"]),
            tuple(Microshard(*entry) if isinstance(entry, list) else entry for entry in stored["microshards"]),
            _checked_count(stored["examples_processed"]),
            _checked_count(stored["tokens_processed"]),
            WorkDisposition(stored["disposition"]),
            None
            if stored["offsets"] is None
            else (_checked_count(stored["offsets"][0]), _checked_count(stored["offsets"][1])),
        )

    def _content(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "lease_id": self.lease_id,
            "peer_id": self.peer_id,
            "completed_at": _utc(self.completed_at).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "microshards": [
                [shard.file, shard.first_row, shard.rows] if isinstance(shard, Microshard) else shard
                for shard in self.microshards
            ],
            "examples_processed": self.examples_processed,
            "tokens_processed": self.tokens_processed,
            "disposition": self.disposition.value,
            "offsets": None if self.offsets is None else list(self.offsets),
        }


@dataclass(frozen=True)
class DataReceiptBuilder:
    """Makes a `DataReceipt`. Start with `accepted` or `skipped`, and finish with `build`.

    Attributes:
        disposition: Whether the rows were trained on or skipped.
        examples_processed: The number of rows.
        tokens_processed: The number of IDs looked up.
        offsets: The half-open range of the lease's rows that `covering` has set, or None for all of them.

    Example:
        ```python
        from jagline.batches import AssignmentLease, DataReceiptBuilder, Microshard

        lease = AssignmentLease("epoch-0/lease-0", "rank-0", [Microshard("day1.parquet", 0, 1000)])
        receipt = DataReceiptBuilder.accepted(1000, 26000).build(lease, "2025-01-01T00:00:00Z")
        assert receipt.examples_processed == 1000
        ```
    """

    disposition: WorkDisposition
    examples_processed: int
    tokens_processed: int
    offsets: tuple[int, int] | None = None

    @classmethod
    def accepted(cls, examples_processed: int, tokens_processed: int) -> Self:
        """Starts a receipt for rows that were trained on.

        Args:
            examples_processed: The number of rows.
            tokens_processed: The number of IDs looked up.

        Raises:
            ValueError: If either is not a whole number of 0 or more.
        """
        return cls(WorkDisposition.ACCEPTED, _checked_count(examples_processed), _checked_count(tokens_processed))

    @classmethod
    def skipped(cls, examples: int) -> Self:
        """Starts a receipt for this many rows that could not be read."""
        return cls(WorkDisposition.SKIPPED, _checked_count(examples), 0)

    def covering(self, start: int, stop: int) -> Self:
        """Returns a builder whose receipt covers only the offsets `start:stop` of the lease."""
        return replace(self, offsets=(_checked_count(start), _checked_count(stop)))

    def build(self, lease: AssignmentLease, completed_at: datetime | float | str) -> DataReceipt:
        """Returns the receipt.

        Args:
            lease: The lease that the work was done on.
            completed_at: A datetime (UTC if it has no zone), seconds since 1970, or ISO 8601 text.
        """
        return DataReceipt(
            lease.lease_id,
            lease.peer_id,
            _utc(completed_at),
            lease.microshards,
            self.examples_processed,
            self.tokens_processed,
            self.disposition,
            self.offsets,
        )


def _checked_count(value: Any) -> int:
    if not hasattr(value, "__index__") or value < 0:
        raise ValueError(f"A count must be a whole number of 0 or more, not {value!r}.")
    return int(value)


def _utc(moment: datetime | float | str) -> datetime:
    if isinstance(moment, str):
        moment = datetime.fromisoformat(moment)
    if not isinstance(moment, datetime):
        return datetime.fromtimestamp(moment, UTC)
    return moment.replace(tzinfo=UTC) if moment.tzinfo is None else moment.astimezone(UTC)
