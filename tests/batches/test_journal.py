"""A stream's acknowledged batches on disk."""

import errno
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

from jagline.batches.stream.endpoint import StreamEndpoint
from jagline.batches.stream.journal import Journal
from jagline.batches.stream.producer import BatchRefused, StreamProducer
from jagline.batches.stream.queue import StreamItem
from jagline.batches.stream.wire import write_batch
from jagline.configs.common.errors import UserError

pytestmark = pytest.mark.timeout(60)

FIXTURE = Path(__file__).parents[1] / "fixtures" / "stream_journal_format_1"


def batch(number):
    return pa.record_batch({"n": [number] * 3})


def append(journal, number):
    return journal.append(StreamItem(batch(number), b"", "sender", number), write_batch(batch(number)))


def replayed(folder, positions=None, *share):
    items = Journal(folder, positions or {}, *share).replay()
    return [(item.batch["n"][0].as_py(), item.place.trained_rows) for item in items]


def test_a_stored_journal_opens():
    assert replayed(FIXTURE) == [(0, 0), (1, 0), (2, 0)] and Journal(FIXTURE, {}).sequences == {"sender": 2}


def test_replay_starts_at_the_position_and_only_covered_segments_go(tmp_path):
    journal = Journal(tmp_path, {})
    places = [append(journal, number) for number in range(2)]
    journal.advance(places[1], 1, 3)
    journal.prune(early := journal.positions())
    places.append(append(journal, 2))
    assert replayed(tmp_path, early) == [(1, 1), (2, 0)] and Journal(tmp_path, early).backlog == 2
    journal.advance(places[1], 3, 3)
    journal.prune(later := journal.positions())
    assert len(list(tmp_path.iterdir())) == 1
    assert replayed(tmp_path, later, 0, 2) + replayed(tmp_path, later, 1, 2) == [(2, 0)]


def test_a_torn_last_record_is_left_out_and_other_damage_is_refused(tmp_path):
    (source,) = FIXTURE.iterdir()
    content = source.read_bytes()
    path = Path(shutil.copy(source, tmp_path))
    record = (len(content) - content.index(b"\n") - 1) // 3
    for cut in range(1, len(content), 7):
        path.write_bytes(content[:-cut])
        assert len(replayed(tmp_path)) == max(3 + -cut // record, 0)
    for at in (30, 100, 100 + record):  # a length, and the rows of two batches
        path.write_bytes(content[:at] + b"\x55" + content[at + 1 :])
        with pytest.raises(UserError, match="is damaged"):
            replayed(tmp_path)
    path.write_bytes(content.replace(b"journal 1", b"journal 2"))
    with pytest.raises(UserError, match="newer jagline"):
        replayed(tmp_path)


def test_a_batch_is_acknowledged_only_once_stored_and_never_stored_twice(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.delenv("JAGLINE_STREAM_TOKEN", raising=False)
    journal = Journal(tmp_path, {})
    with StreamEndpoint("flight://127.0.0.1:0") as endpoint, StreamProducer(endpoint.address) as producer:
        endpoint.store_in(journal, {producer.id: 0})  # an earlier trainer stored it, and died before it could reply
        endpoint.announce([endpoint.address])
        producer.send(batch(0))
        producer.send(batch(1))
        with monkeypatch.context() as patch, pytest.raises(BatchRefused, match="No space left"):
            patch.setattr("os.fdatasync", full)
            producer.send(batch(2))
        producer.send(batch(3))
        assert endpoint.queued == 2
    journal.close()
    assert replayed(tmp_path) == [(1, 0), (3, 0)]
