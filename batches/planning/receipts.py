"""Who was given which rows, and the receipts for what became of them."""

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
    """A range of one file's rows."""

    file: str
    first_row: int
    rows: int


# A microshard may also be known by nothing but a name or a number.
MicroshardLike = Microshard | str | int


@dataclass(frozen=True, init=False)
class AssignmentLease:
    """One shuffle window of microshards, as held by one peer."""

    lease_id: str
    peer_id: str
    microshards: tuple[MicroshardLike, ...]

    def __init__(self, lease_id: str, peer_id: str, microshards: Iterable[MicroshardLike]) -> None:
        vars(self).update(lease_id=lease_id, peer_id=peer_id, microshards=tuple(microshards))


class WorkDisposition(StrEnum):
    ACCEPTED = "accepted"  # trained, and part of a committed checkpoint
    SKIPPED = "skipped"  # unreadable, and passed over on request


@dataclass(frozen=True)
class DataReceipt:
    lease_id: str
    peer_id: str
    completed_at: datetime
    microshards: tuple[MicroshardLike, ...]
    examples_processed: int
    tokens_processed: int  # the IDs looked up
    disposition: WorkDisposition
    offsets: tuple[int, int] | None = None  # the half-open range of the lease's rows; None for all of them
    receipt_id: str = field(init=False)

    def __post_init__(self) -> None:
        vars(self)["receipt_id"] = hashlib.sha256(self.canonical_bytes()).hexdigest()

    def canonical_bytes(self) -> bytes:
        """What `receipt_id` is the SHA-256 of: JSON in ASCII, with sorted keys, no spaces, and the time in UTC."""
        return json.dumps(self._content(), sort_keys=True, separators=(",", ":")).encode("ascii")

    def to_dict(self) -> dict[str, Any]:
        return {"receipt_id": self.receipt_id, **self._content()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """The receipt with this content. Its ID is computed anew, so it differs from the stored one after an edit."""
        if stored["format"] != FORMAT:
            raise ValueError(f"unknown receipt format {stored['format']!r}")
        return cls(
            stored["lease_id"],
            stored["peer_id"],
            _utc(stored["completed_at"]),
            tuple(Microshard(*entry) if isinstance(entry, list) else entry for entry in stored["microshards"]),
            _count(stored["examples_processed"]),
            _count(stored["tokens_processed"]),
            WorkDisposition(stored["disposition"]),
            None if stored["offsets"] is None else (_count(stored["offsets"][0]), _count(stored["offsets"][1])),
        )

    def _content(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "lease_id": self.lease_id,
            "peer_id": self.peer_id,
            "completed_at": _utc(self.completed_at).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "microshards": [
                [m.file, m.first_row, m.rows] if isinstance(m, Microshard) else m for m in self.microshards
            ],
            "examples_processed": self.examples_processed,
            "tokens_processed": self.tokens_processed,
            "disposition": self.disposition.value,
            "offsets": None if self.offsets is None else list(self.offsets),
        }


@dataclass(frozen=True)
class DataReceiptBuilder:
    disposition: WorkDisposition
    examples_processed: int
    tokens_processed: int
    offsets: tuple[int, int] | None = None

    @classmethod
    def accepted(cls, examples_processed: int, tokens_processed: int) -> Self:
        return cls(WorkDisposition.ACCEPTED, _count(examples_processed), _count(tokens_processed))

    @classmethod
    def skipped(cls, examples: int) -> Self:
        return cls(WorkDisposition.SKIPPED, _count(examples), 0)

    def covering(self, start: int, stop: int) -> Self:
        """Limits the receipt to these offsets of the lease."""
        return replace(self, offsets=(_count(start), _count(stop)))

    def build(self, lease: AssignmentLease, completed_at: datetime | float | str) -> DataReceipt:
        """`completed_at` is a datetime (UTC if it has no zone), seconds since 1970, or ISO 8601 text."""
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


def _count(value: Any) -> int:
    if not hasattr(value, "__index__") or value < 0:
        raise ValueError(f"A count must be a whole number of 0 or more, not {value!r}.")
    return int(value)


def _utc(moment: datetime | float | str) -> datetime:
    if isinstance(moment, str):
        moment = datetime.fromisoformat(moment)
    if not isinstance(moment, datetime):
        return datetime.fromtimestamp(moment, UTC)
    return moment.replace(tzinfo=UTC) if moment.tzinfo is None else moment.astimezone(UTC)
