"""Checks a run's receipts against its data plan, to show that each row was trained once an epoch.

An audit needs neither the data nor torch.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from jagline.batches.planning import assignment
from jagline.batches.planning.plan import Lease, Leasing
from jagline.batches.planning.receipts import DataReceipt, WorkDisposition
from jagline.configs.common.errors import UserError
from jagline.trainer.runs.files import checksum
from jagline.trainer.runs.folder import Checkpoint, RunFolder
from jagline.trainer.runs.state import Progress

# Each receipt comes with its file and line, which messages about it name.
Receipts = Iterator[tuple[str, DataReceipt]]


@dataclass
class _EpochTally:
    """What the receipts of one epoch add up to."""

    accepted: list[assignment.Interval] = field(default_factory=list)
    rows: int = 0
    skipped: int = 0
    tokens: int = 0


def audit(run: RunFolder) -> dict[str, Any]:
    """Returns `ok`, a summary of each epoch, and a list of the problems found.

    In an epoch's summary, `missing` counts the rows that the last checkpoint claims to have trained and that no receipt
    covers. `untrained` counts the rows that training never reached.
    """
    checkpoint = run.latest(tensors=False)
    if not checkpoint.rank_folders:
        raise UserError(f"{run.path} holds a source that was counted in one pass, so it has no receipts to audit.")
    progress = checkpoint.progress
    problems: list[str] = []
    plan = run.plan()
    receipts = _read_receipts(run, checkpoint, problems)
    epochs = _audit_files(plan, progress, receipts, problems) if plan else [_audit_stream(progress, receipts)]
    result: dict[str, Any] = {"epochs": epochs, "problems": problems}
    if run.final_pass.checkpoints():
        final = audit(run.final_pass)
        result["final_pass"] = final["epochs"]
        problems += [f"In the final pass: {problem}" for problem in final["problems"]]
    every_epoch = [*epochs, *result.get("final_pass", ())]
    return {"ok": not problems and not any(epoch["missing"] or epoch["repeated"] for epoch in every_epoch), **result}


def _audit_stream(progress: Progress, receipts: Receipts) -> dict[str, Any]:
    """Summarises a stream as one epoch.

    A stream has no plan, so its receipts are compared with each other and with the count of trained rows.
    """
    ranges: dict[str, list[assignment.Interval]] = {}
    skipped = 0
    tokens = 0
    for _, receipt in receipts:
        if receipt.disposition is WorkDisposition.ACCEPTED:
            ranges.setdefault(receipt.lease_id, []).append(receipt.offsets or (0, receipt.examples_processed))
            tokens += receipt.tokens_processed
        else:
            skipped += receipt.examples_processed
    rows = sum(assignment.length(intervals) for intervals in ranges.values())
    distinct_rows = sum(assignment.length(assignment.merged(intervals)) for intervals in ranges.values())
    missing = max(progress.rows - rows, 0)
    repeated = max(rows - distinct_rows, rows - progress.rows)
    status = _status(missing, repeated, bool(progress.epoch_step))
    counts = {"rows": rows, "missing": missing, "repeated": repeated, "skipped": skipped, "untrained": 0}
    return {"epoch": 1, "status": status, **counts, "tokens": tokens}


def _status(missing: int, repeated: int, unfinished: bool) -> str:
    if missing:
        return "has holes"
    if repeated:
        return "has repeats"
    return "stopped early" if unfinished else "complete"


def _audit_files(plan: Leasing, progress: Progress, receipts: Receipts, problems: list[str]) -> list[dict[str, Any]]:
    """Summarises each epoch that has begun, and adds what is wrong to `problems`."""
    epochs_begun = progress.epoch + 1 if progress.epoch_step else progress.epoch
    epochs = [_EpochTally() for _ in range(epochs_begun)]
    leases = {lease.id: lease for number in range(len(epochs)) for lease in plan.leases(number)}
    for position, receipt in receipts:
        lease = leases.get(receipt.lease_id)
        if lease is None or not _fits_lease(receipt, lease, plan):
            problems.append(f"{position}: the receipt does not fit {receipt.lease_id} of the data plan.")
            continue
        epoch = epochs[lease.epoch]
        (start, stop) = receipt.offsets or (0, lease.rows)
        if receipt.disposition is WorkDisposition.ACCEPTED:
            epoch.accepted.append((lease.start + start, lease.start + stop))
            epoch.rows += receipt.examples_processed
            epoch.tokens += receipt.tokens_processed
        else:
            epoch.skipped += receipt.examples_processed

    return [_summarise_epoch(number, epoch, plan, progress, problems) for number, epoch in enumerate(epochs)]


def _summarise_epoch(
    number: int, epoch: _EpochTally, plan: Leasing, progress: Progress, problems: list[str]
) -> dict[str, Any]:
    """Compares the rows that an epoch's receipts cover with those that the checkpoint claims to have trained."""
    is_finished = number < progress.epoch
    claimed = [(0, plan.rows)] if is_finished else [(start, stop) for start, stop in progress.trained]
    covered = assignment.length(assignment.merged(epoch.accepted))
    covered_or_claimed = assignment.length(assignment.merged(epoch.accepted + claimed))
    missing = covered_or_claimed - covered
    repeated = assignment.length(epoch.accepted) - covered
    if covered_or_claimed > assignment.length(claimed):
        problems.append(f"Epoch {number + 1} has receipts for rows that the checkpoint has not trained.")
    if epoch.rows + epoch.skipped != assignment.length(epoch.accepted):
        problems.append(f"In epoch {number + 1}, the counts of trained and skipped rows do not add up to the ranges.")
    untrained = plan.rows - assignment.length(claimed)
    return {
        "epoch": number + 1,
        "status": _status(missing, repeated, untrained > 0),
        "rows": epoch.rows,
        "missing": missing,
        "repeated": repeated,
        "skipped": epoch.skipped,
        "untrained": untrained,
        "tokens": epoch.tokens,
    }


def _read_receipts(run: RunFolder, checkpoint: Checkpoint, problems: list[str]) -> Receipts:
    """Yields the receipts whose ID matches their content, and adds the others to `problems`.

    A file that a killed job wrote after its last checkpoint is passed over.
    """
    committed = checkpoint.manifest["receipts"]
    present = {path.name for path in run.receipt_folder.glob("*.jsonl")}
    problems += [f"receipts/{name} is missing." for name in committed if name not in present]
    for name in sorted(present):
        if (
            name not in committed
            and re.fullmatch(r"\d+\.jsonl", name)
            and int(name.split(".")[0]) > checkpoint.progress.checkpoints
        ):
            continue
        content = (run.receipt_folder / name).read_bytes()
        if checksum(content) != committed.get(name):
            problems.append(f"receipts/{name} is not as its checkpoint committed it.")
        for number, line in enumerate(content.splitlines(), 1):
            position = f"receipts/{name}, line {number}"
            try:
                stored = json.loads(line)
                receipt = DataReceipt.from_dict(stored)
                altered = receipt.receipt_id != stored["receipt_id"]
            except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
                problems.append(f"{position}: this is not a receipt.")
                continue
            if altered:
                problems.append(f"{position}: the receipt was altered, as its ID does not match its content.")
            else:
                yield position, receipt


def _fits_lease(receipt: DataReceipt, lease: Lease, plan: Leasing) -> bool:
    """Returns whether the receipt's microshards and rows are ones that the plan gave to this lease."""
    start, stop = receipt.offsets or (0, lease.rows)
    planned = plan.microshards(lease.row_ranges)
    if receipt.disposition is WorkDisposition.ACCEPTED:
        microshards_match = list(receipt.microshards) == planned
    else:
        microshards_match = all(shard in planned for shard in receipt.microshards)
    return microshards_match and start < stop <= lease.rows and receipt.examples_processed <= stop - start
