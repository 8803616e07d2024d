import pickle
import subprocess
import sys
from dataclasses import dataclass

import pyarrow as pa
import pytest
import torch
from torchrec import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

from jagline.batches import BatchBase, DataclassBatch


def ids():
    return KeyedJaggedTensor(["a", "b"], torch.tensor([1, 2, 3]), lengths=torch.tensor([1, 0, 1, 0, 1, 0]))


Generated = DataclassBatch.from_fields(
    "Clicks", {"absent": torch.Tensor, "ids": KeyedJaggedTensor, "dense": torch.Tensor}
)


@dataclass
class ByHand(DataclassBatch):
    dense: torch.Tensor | None = None
    more: dict | None = None


def test_absent_fields_are_skipped_everywhere():
    batch = Generated(ids=ids(), dense=torch.ones(3, 2))
    assert isinstance(batch, BatchBase) and isinstance(batch, Pipelineable)
    assert Generated.feature_names() == ["absent", "ids", "dense"]
    assert list(batch.as_dict()) == ["ids", "dense"]
    assert repr(batch) == "Clicks(ids=KeyedJaggedTensor(keys=2, stride=3, values=3), dense=float32[3, 2])"
    moved = batch.to("meta")
    assert type(moved) is Generated and moved.absent is None
    assert moved.dense.is_meta and moved.ids.values().is_meta and not batch.dense.is_meta


def test_batch_size_of_keyed_jagged_tensors_alone():
    assert Generated(ids=ids()).batch_size == 3
    with pytest.raises(ValueError, match="no tensor"):
        _ = Generated().batch_size


def test_a_handwritten_batch_moves_nested_tensors_and_keeps_the_rest():
    batch = ByHand(more={"x": torch.zeros(4), "note": "text"})
    assert (batch.batch_size, repr(batch)) == (4, "ByHand(more={x: float32[4], note: str})")
    assert batch.to("meta").more["x"].is_meta and batch.to("meta").more["note"] == "text"
    assert pickle.loads(pickle.dumps(batch)).more["x"].tolist() == [0] * 4


def test_pinning_and_streams_reach_every_tensor(monkeypatch):
    seen = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor + 10)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: seen.append((tensor.numel(), stream)))
    batch = Generated(ids=ids(), dense=torch.ones(7))
    assert batch.pin_memory().dense[0] == 11 and batch.pin_memory().ids.values().tolist() == [11, 12, 13]
    batch.record_stream("stream")
    assert {(3, "stream"), (6, "stream"), (7, "stream")} <= set(seen)


def test_from_schema_gives_each_column_a_field():
    columns = {
        "user id": pa.int64(),
        "tags": pa.list_(pa.string()),
        "vector": pa.list_(pa.float32()),
        "to": pa.int8(),
        "1st": pa.bool_(),
    }
    kind = DataclassBatch.from_schema("Rows", pa.schema(columns))
    assert kind.feature_names() == ["user_id", "tags", "vector", "to_", "_1st"]
    assert [name for name, field in kind.__annotations__.items() if field is KeyedJaggedTensor] == ["tags"]
    with pytest.raises(ValueError, match="batch_size"):
        DataclassBatch.from_fields("Bad", {"batch_size": int})


@pytest.mark.slow
def test_generated_classes_unpickle_in_a_process_that_never_made_them():
    batch = Generated(ids=ids())
    assert type(pickle.loads(pickle.dumps(batch))) is Generated
    code = (
        "import pickle, sys; batch = pickle.load(sys.stdin.buffer); print(type(batch).__name__, "
        "batch.ids.values().tolist())"
    )
    done = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(batch), capture_output=True, timeout=120)
    assert done.stdout.strip() == b"Clicks [1, 2, 3]"
