import hashlib
import json
import shutil
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone

import pyarrow.parquet as pq
import pytest

from jagline.batches import AssignmentLease, DataReceipt, DataReceiptBuilder, Microshard, WorkDisposition
from jagline.trainer import train
from jagline.trainer.runs.audit import audit
from jagline.trainer.runs.folder import RunFolder

from support import click_rows, jagline

LEASE = AssignmentLease("lease-1", "peer-é", [Microshard("a.parquet", 10, 5), "named", 7])
NOON = datetime(2026, 1, 2, 12, tzinfo=UTC)
RECEIPT = DataReceiptBuilder.accepted(examples_processed=5, tokens_processed=40).build(LEASE, NOON)


def test_the_canonical_encoding_of_format_1():
    encoding = (
        b'{"completed_at":"2026-01-02T12:00:00.000000Z","disposition":"accepted","examples_processed":5,"format":1,'
        b'"lease_id":"lease-1","microshards":[["a.parquet",10,5],"named",7],"offsets":null,"peer_id":"peer-\\u00e9",'
        b'"tokens_processed":40}'
    )
    assert RECEIPT.canonical_bytes() == encoding
    assert (
        RECEIPT.receipt_id
        == hashlib.sha256(encoding).hexdigest()
        == "8c320366dffa6c770d18bef0af0eff421be20e1aff53e73ab50e97d0c21a01b9"
    )
    assert DataReceipt.from_dict(json.loads(json.dumps(RECEIPT.to_dict()))) == RECEIPT
    for same in (
        NOON.astimezone(timezone(timedelta(hours=2))),
        NOON.timestamp(),
        NOON.replace(tzinfo=None),
        NOON.isoformat(),
    ):
        assert DataReceiptBuilder.accepted(5, 40).build(LEASE, same) == RECEIPT


def test_every_field_is_in_the_id():
    changes = {
        "lease_id": "lease-2",
        "peer_id": "peer",
        "completed_at": NOON + timedelta(microseconds=1),
        "microshards": LEASE.microshards[::-1],
        "examples_processed": 6,
        "tokens_processed": 41,
        "disposition": WorkDisposition.SKIPPED,
        "offsets": (0, 5),
    }
    assert (
        len({RECEIPT.receipt_id, *(replace(RECEIPT, **{key: value}).receipt_id for key, value in changes.items())}) == 9
    )
    with pytest.raises(ValueError, match="whole number"):
        DataReceiptBuilder.accepted(-1, 0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("receipts")
    pq.write_table(click_rows(1000).select(["user_id", "tags", "clicked"]), folder / "rows.parquet", row_group_size=300)
    keys = [
        "data.window_rows=200",
        "data.valid_ratio=0",
        "train.batch_size=100",
        "train.max_steps=14",
        "checkpoint.every_steps=5",
    ]
    train(None, keys, data=folder / "rows.parquet", label="clicked", out=folder / "run")
    (folder / "rows.parquet").unlink()  # an audit needs no data
    return folder / "run"


def test_an_epoch_that_stopped_early_has_no_holes(trained):
    result = json.loads(jagline("audit", trained, "--json").stdout)
    assert result["ok"]
    assert [(e["status"], e["rows"], e["missing"], e["repeated"], e["untrained"]) for e in result["epochs"]] == [
        ("complete", 1000, 0, 0, 0),
        ("stopped early", 400, 0, 0, 600),
    ]
    assert result["epochs"][0]["tokens"] == 1000 + sum(map(len, click_rows(1000)["tags"].to_pylist()))


def forged(line):
    return json.dumps(replace(DataReceipt.from_dict(json.loads(line)), tokens_processed=1).to_dict())


@pytest.mark.parametrize(
    ("change", "status", "problem"),
    [
        (lambda lines: lines[1:], "has holes", "not as its checkpoint committed"),
        (lambda lines: [*lines, lines[0]], "has repeats", "not as its checkpoint committed"),
        (
            lambda lines: [lines[0].replace("rank-0", "rank-9"), *lines[1:]],
            "has holes",
            "line 1: the receipt was altered",
        ),
        (lambda lines: [forged(lines[0]), *lines[1:]], "complete", "not as its checkpoint committed"),
        (lambda lines: [lines[0][:50], *lines[1:]], "has holes", "line 1: this is not a receipt"),
    ],
    ids=["deleted", "duplicated", "edited", "forged", "cut"],
)
def test_the_audit_catches(trained, tmp_path, change, status, problem):
    run = shutil.copytree(trained, tmp_path / "run")
    path = run / "receipts" / "000001.jsonl"
    lines = path.read_text().splitlines()
    path.write_text("\n".join(change(lines)) + "\n")
    result = audit(RunFolder(run))
    rows = json.loads(lines[0])["examples_processed"]
    first = result["epochs"][0]
    assert not result["ok"] and problem in " ".join(result["problems"])
    assert (first["status"], first["missing"], first["repeated"]) == (
        status,
        rows * (status == "has holes"),
        rows * (status == "has repeats"),
    )


def test_a_lost_or_copied_file_fails_the_command(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "receipts" / "000001.jsonl").rename(tmp_path / "moved")
    assert "Epoch 1: has holes, 500 rows trained, 500 missing" in jagline("audit", run, expect=1).stdout
    for name in ("000001.jsonl", "000001 copy.jsonl"):
        shutil.copy(tmp_path / "moved", run / "receipts" / name)
    assert audit(RunFolder(run))["epochs"][0]["repeated"] == 500
