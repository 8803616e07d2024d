"""Holds a run's receipts against its data plan. Needs neither the data nor torch."""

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

Receipts = Iterator[tuple[str, DataReceipt]]  # each with its file and line


@dataclass
class _Epoch:
    accepted: list[assignment.Interval] = field(default_factory=list)
    rows: int = 0
    skipped: int = 0
    tokens: int = 0


def audit(run: RunFolder) -> dict[str, Any]:
    """`missing` counts rows that the last checkpoint holds as trained and no receipt covers; `untrained` the rest."""
    checkpoint = run.latest(tensors=False)
    if not checkpoint.rank_folders:
        raise UserError(f"{run.path} holds a source that was counted in one pass, so it has no receipts to audit.")
    progress = checkpoint.progress
    problems: list[str] = []
    plan = run.plan()
    receipts = _receipts(run, checkpoint, problems)
    epochs = _audit_files(plan, progress, receipts, problems) if plan else [_audit_stream(progress, receipts)]
    result: dict[str, Any] = {"epochs": epochs, "problems": problems}
    if run.final_pass.checkpoints():
        final = audit(run.final_pass)
        result["final_pass"] = final["epochs"]
        problems += [f"In the final pass: {problem}" for problem in final["problems"]]
    every_epoch = [*epochs, *result.get("final_pass", ())]
    return {"ok": not problems and not any(epoch["missing"] or epoch["repeated"] for epoch in every_epoch), **result}


def _audit_stream(progress: Progress, receipts: Receipts) -> dict[str, Any]:
    """A stream has no plan, so the receipts are held against each other and against the count of trained rows."""
    ranges: dict[str, list[assignment.Interval]] = {}
    skipped = tokens = 0
    for _, receipt in receipts:
        if receipt.disposition is WorkDisposition.ACCEPTED:
            ranges.setdefault(receipt.lease_id, []).append(receipt.offsets or (0, receipt.examples_processed))
            tokens += receipt.tokens_processed
        else:
            skipped += receipt.examples_processed
    rows, covered = (
        sum(assignment.length(change(parts)) for parts in ranges.values()) for change in (list, assignment.merged)
    )
    missing = max(progress.rows - rows, 0)
    repeated = max(rows - covered, rows - progress.rows)
    status = _status(missing, repeated, bool(progress.epoch_step))
    counts = {"rows": rows, "missing": missing, "repeated": repeated, "skipped": skipped, "untrained": 0}
    return {"epoch": 1, "status": status, **counts, "tokens": tokens}


def _status(missing: int, repeated: int, unfinished: bool) -> str:
    return "has holes" if missing else "has repeats" if repeated else "stopped early" if unfinished else "complete"


def _audit_files(plan: Leasing, progress: Progress, receipts: Receipts, problems: list[str]) -> list[dict[str, Any]]:
    epochs = [_Epoch() for _ in range(progress.epoch + bool(progress.epoch_step))]
    leases = {lease.id: lease for number in range(len(epochs)) for lease in plan.leases(number)}
    for place, receipt in receipts:
        lease = leases.get(receipt.lease_id)
        if lease is None or not _fits(receipt, lease, plan):
            problems.append(f"{place}: the receipt does not fit {receipt.lease_id} of the data plan.")
            continue
        epoch = epochs[lease.epoch]
        (start, stop) = receipt.offsets or (0, lease.rows)
        if receipt.disposition is WorkDisposition.ACCEPTED:
            epoch.accepted.append((lease.start + start, lease.start + stop))
            epoch.rows += receipt.examples_processed
            epoch.tokens += receipt.tokens_processed
        else:
            epoch.skipped += receipt.examples_processed

    results = []
    for number, epoch in enumerate(epochs):
        due = [(0, plan.rows)] if number < progress.epoch else [(start, stop) for start, stop in progress.trained]
        covered = assignment.length(assignment.merged(epoch.accepted))
        either = assignment.length(assignment.merged(epoch.accepted + due))
        missing = either - covered
        repeated = assignment.length(epoch.accepted) - covered
        if either > assignment.length(due):
            problems.append(f"Epoch {number + 1} has receipts for rows that the checkpoint has not trained.")
        if epoch.rows + epoch.skipped != assignment.length(epoch.accepted):
            problems.append(
                f"In epoch {number + 1}, the counts of trained and skipped rows do not add up to the ranges."
            )
        untrained = plan.rows - assignment.length(due)
        status = _status(missing, repeated, untrained > 0)
        counts = {
            "rows": epoch.rows,
            "missing": missing,
            "repeated": repeated,
            "skipped": epoch.skipped,
            "untrained": untrained,
        }
        results.append({"epoch": number + 1, "status": status, **counts, "tokens": epoch.tokens})
    return results


def _receipts(run: RunFolder, checkpoint: Checkpoint, problems: list[str]) -> Receipts:
    """Those whose ID is right. A file that a killed job wrote after its last commit is not among them."""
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
            place = f"receipts/{name}, line {number}"
            try:
                stored = json.loads(line)
                receipt = DataReceipt.from_dict(stored)
                altered = receipt.receipt_id != stored["receipt_id"]
            except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
                problems.append(f"{place}: this is not a receipt.")
                continue
            if altered:
                problems.append(f"{place}: the receipt was altered, as its ID does not match its content.")
            else:
                yield place, receipt


def _fits(receipt: DataReceipt, lease: Lease, plan: Leasing) -> bool:
    start, stop = receipt.offsets or (0, lease.rows)
    planned = plan.microshards(lease.row_ranges)
    whole = receipt.disposition is WorkDisposition.ACCEPTED
    right = list(receipt.microshards) == planned if whole else all(shard in planned for shard in receipt.microshards)
    return right and start < stop <= lease.rows and receipt.examples_processed <= stop - start
