"""The PERSIA API's parts that need no tables: batches, their bytes, the configs and the small modules."""

import json
import logging
import pickle
import sys

import numpy as np
import pyarrow as pa
import pytest

from jagline.configs.common.errors import UserError
from jagline.trainer.persia import env, logger, utils
from jagline.trainer.persia.contents import ARRAY_TYPES, Contents
from jagline.trainer.persia.embedding import EmbeddingConfig
from jagline.trainer.persia.embedding.data import (
    IDTypeFeature,
    IDTypeFeatureWithSingleID,
    Label,
    NonIDTypeFeature,
    PersiaBatch,
)
from jagline.trainer.persia.embedding.optim import SGD, Adagrad, Adam
from jagline.trainer.persia.slots import Slots

from support import finish, start

IDS = np.array([0, 2**63, 2**64 - 1], np.uint64)
ONE = IDTypeFeatureWithSingleID("user", IDS)


@pytest.mark.parametrize("dtype", ARRAY_TYPES)
@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 0), (3, 2, 5)])
def test_bytes_keep_every_type_and_shape(dtype, shape):
    array = np.asfortranarray(np.random.default_rng(0).integers(0, 3, shape).astype(dtype))
    tags = IDTypeFeature("tags", [IDS[::-1], IDS[:0], IDS[1:]])
    batch = PersiaBatch([ONE, tags], [NonIDTypeFeature(array, "x")], [Label(array[::-1])], meta=b"\xff\0")
    read = Contents.from_bytes(batch.to_bytes())
    assert [(ids.name, ids.values.tolist(), ids.lengths.tolist()) for ids in read.ids] == [
        ("user", [0, 2**63, 2**64 - 1], [1, 1, 1]),
        ("tags", [2**64 - 1, 2**63, 0, 2**63, 2**64 - 1], [3, 0, 2]),
    ]
    np.testing.assert_array_equal(read.arrays[0].values, array, strict=True)
    np.testing.assert_array_equal(read.labels[0].values, array[::-1], strict=True)
    assert (read.meta, read.requires_grad, read.arrays[0].name) == (b"\xff\0", True, "x")


def test_a_batch_copies_its_arrays():
    ids = IDS.copy()
    labels = np.ones(3)
    batch = PersiaBatch([IDTypeFeatureWithSingleID("user", ids)], labels=[Label(labels)])
    before = batch.to_bytes()
    ids[:] = 7
    labels[:] = 0
    assert batch.to_bytes() == before


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: IDTypeFeature("tags", [IDS, IDS.astype(np.int64)]), "'tags': sample 1 is an array of int64"),
        (lambda: IDTypeFeature("tags", [[1]]), "'tags': sample 0 is a list"),
        (lambda: IDTypeFeature("tags", IDS), "'tags': sample 0 is a uint64"),
        (lambda: IDTypeFeatureWithSingleID("user", IDS[:, None]), r"'user'.*\[3, 1\]"),
        (lambda: NonIDTypeFeature(np.zeros(3, np.float16), "price"), "'price' is an array of float16"),
        (lambda: NonIDTypeFeature(np.zeros(3, ">f4"), "price"), "'price'"),
        (lambda: Label(np.array(1.0), "clicked"), "'clicked'"),
        (lambda: PersiaBatch([ONE], labels=[Label(np.zeros(2), "clicked")]), "'clicked' has 2 samples"),
        (lambda: PersiaBatch([ONE], batch_size=4, requires_grad=False), "'user' has 3 samples"),
        (lambda: PersiaBatch([IDTypeFeature("tags", [])], requires_grad=False), "'tags' has no samples"),
        (lambda: PersiaBatch([], requires_grad=False), "at least one ID feature"),
        (lambda: SGD(0.1, momentum=0.9), "momentum"),
        (lambda: SGD(float("nan")), "lr"),
        (lambda: Adagrad(weight_decay=0.1), "weight_decay"),
        (lambda: Adagrad(g_square_momentum=0.9), "g_square_momentum"),
        (lambda: Adam(weight_decay=0.1), "weight_decay"),
        (lambda: Adam(betas=(0.9, 1)), "betas"),
        (lambda: EmbeddingConfig(admit_probability=2), "admit_probability"),
        (lambda: EmbeddingConfig((1, -1)), "emb_initialization"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(UserError, match=message):
        make()


def test_a_training_batch_needs_labels_and_wrapped_features():
    with pytest.raises(RuntimeError, match="labels"):
        PersiaBatch([ONE])
    with pytest.raises(TypeError, match=r"id_type_features\[1\]"):
        PersiaBatch([ONE, IDS], requires_grad=False)


def test_other_data_is_refused():
    batch = PersiaBatch([ONE], labels=[Label(np.zeros((3, 2)))])
    for data in (b"", pickle.dumps([1]), batch.to_bytes()[:-40]):
        with pytest.raises(UserError):
            Contents.from_bytes(data)
    good = batch.data.to_arrow()
    ((key, text),) = good.schema.metadata.items()
    changes = [{"format": 2}, {"labels": [[3]]}, {"labels": []}, {"arrays": [[1]]}, {"meta": "*"}, {"labels": 1}]
    bad = [good.replace_schema_metadata({key: json.dumps(json.loads(text) | change)}) for change in changes]
    bad.append(good.replace_schema_metadata())
    bad.append(good.set_column(0, "user", pa.array([[1], [None], [3]], pa.large_list(pa.uint64()))))
    bad.append(good.set_column(1, "y", pa.array([[1.0], [1.0] * 3, [1.0] * 2], pa.large_list(pa.float64()))))
    for record in bad:
        with pytest.raises(UserError, match="not a PersiaBatch"):
            Contents.from_arrow(record)


@pytest.mark.parametrize(
    ("slots", "groups", "message"),
    [
        ({"a": {}}, {}, "slots_config.a.dim"),
        ({"a": {"dim": 4, "sqrt_scale": True}}, {}, "a.sqrt_scale: there is no such key"),
        ({"a": {"dim": 4, "hash_stack_config": {"hash_stack_rounds": 2}}}, {}, "'a'.*embedding_size"),
        ({"a": {"dim": 4}, "b": {"dim": 8}}, {"g": ["a", "b"]}, "'a' and 'b'"),
        ({"a": {"dim": 4}, "b": {"dim": 4}}, {"a": ["b"]}, "Rename"),
        ({"a": {"dim": 4}}, {"g": ["a"], "h": ["a"]}, "'g' and 'h'"),
        ({"user": {"dim": 4}}, {"g": ["users"]}, "Did you mean 'user'"),
    ],
)
def test_config_mistakes_are_named(tmp_path, slots, groups, message):
    utils.dump_yaml({"slots_config": slots, "feature_groups": groups}, tmp_path / "slots.yml")
    with pytest.raises(UserError, match=message):
        Slots.read(str(tmp_path / "slots.yml"), None)


def test_ranks_come_from_the_environment(monkeypatch):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    assert (env.get_rank(), env.get_local_rank(), env.get_world_size()) == (0, 0, 1)
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "0")
    assert env.get_rank() == 3
    with pytest.raises(UserError, match="WORLD_SIZE"):
        env.get_world_size()


def test_the_error_log_keeps_strictly_higher_levels(tmp_path):
    log = logger.setLogger("persia test", enable_err_redirect=True, err_redirect_filepath=str(tmp_path / "log"))
    log.info("usual")
    log.log(logging.INFO + 1, "graver")
    assert [line.split()[-1] for line in (tmp_path / "log").read_text().splitlines()] == ["graver"]
    assert logger.get_default_logger() is logger.get_default_logger("other")


def test_producers_and_the_helper_import_no_torch():
    code = (
        "import sys, jagline.trainer.persia.helper, jagline.trainer.persia.embedding.optim\n"
        "from jagline.trainer.persia.ctx import DataCtx\n"
        "assert 'torch' not in sys.modules"
    )
    finish(start([sys.executable, "-c", code]))
