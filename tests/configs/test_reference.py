"""The config reference's defaults for a log, held against what runs on logs really resolve."""

import re
from operator import attrgetter

import numpy as np
import pyarrow as pa
import pytest
import yaml

from jagline.configs import UserError
from jagline.configs.reference import reference
from jagline.configs.section import Section
from jagline.trainer import Callback, train

ROLES = {"user": "user", "item": "item", "time": "time"}
# A run records these: they are its inputs, or say how it read them.
RECORDED = ("data.train", "data.infer", "data.contract.", "data.pinned.", "embedding.tables", "features", "tasks")


def documented():
    """Each key's cells, by the names of its table's columns."""
    keys = {}
    for line in reference().splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if line.startswith("| key |"):
            header = cells
        elif line.startswith("| `"):
            keys[cells[0].strip("`")] = dict(zip(header, cells, strict=True))
    return keys


def stated_default(cells, conditions, head):
    """The value that a reader takes from a row: the last clause that applies, or else the plain default."""
    value = yaml.safe_load(cells["default"].strip("`"))
    for code, condition in re.findall(r"`([^`]*)` ?([^;]*)", cells.get("on a log", "")):
        if not condition or condition in conditions or head in condition.removeprefix("for ").split(", "):
            value = yaml.safe_load(code)
    return value


def walks(users, events):
    user, time = np.divmod(np.arange(users * events), events)
    return pa.table({"user": user, "item": (7 * user + time) % 300, "time": time})


class Resolved(Exception):
    pass


class StopBeforeTraining(Callback):
    def before_training(self, state):
        self.config = state.config
        raise Resolved


@pytest.mark.slow
@pytest.mark.parametrize(
    ("events_per_user", "named", "conditions"),
    [
        (6, {}, {"unless model.name is set", "in a pipeline"}),
        (1000, {"events.sources": []}, {"with long histories"}),
        (6, {"model.name": "two_tower"}, set()),
        (6, {"model.name": "hstu"}, set()),
    ],
)
def test_a_run_on_a_log_resolves_the_documented_defaults(tmp_path, events_per_user, named, conditions):
    stop = StopBeforeTraining()
    with pytest.raises(Resolved):
        train(None, named, events=walks(101, events_per_user), out=tmp_path / "run", callbacks=[stop], **ROLES)
    config = stop.config
    given = {*named, *(f"events.{role}" for role in ROLES)}
    stated = {}
    resolved = {}
    for key, cells in documented().items():
        if key in given or key.startswith(RECORDED) or "NAME" in key or "[]" in key or key.startswith("prepare.task"):
            continue
        value = attrgetter(key)(config)
        if isinstance(value, Section) or cells.get("on a log") in ("from the log", "not allowed"):
            continue
        expected = stated_default(cells, conditions, config.model.name)
        if expected == ["auto"]:
            assert "item_knn" in value
        elif expected is not None or value:
            stated[key] = expected
            resolved[key] = value
    assert resolved == stated
    assert {"train.patience", "train.optimizer.lr", "embedding.dim", "model.blocks"} <= stated.keys()
    for key in ("min_count", "unseen_rate"):
        expected = stated_default(documented()[f"embedding.{key}"], {"in the table of items"}, None)
        assert getattr(config.embedding.table("item"), key) == expected


@pytest.mark.slow
def test_a_run_on_a_log_refuses_the_keys_that_are_documented_as_not_allowed(tmp_path):
    values = {
        "tasks": {"click": {}},
        "sequences": {"history": {}},
        "transforms": {"pair": {"type": "cross", "of": ["user", "item"]}},
        "data.joins": [{"path": "side.parquet", "key": "item"}],
    }
    refused = {key: cells for key, cells in documented().items() if cells.get("on a log") == "not allowed"}
    assert "train.search" in refused
    for key, cells in refused.items():
        value = values.get(key, cells["type"] == "true or false" or "item")
        with pytest.raises(UserError, match=f"{key} does not apply"):
            train(None, {key: value}, events=walks(20, 6), out=tmp_path / key, **ROLES)
