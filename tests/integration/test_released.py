"""The two promises: released names stay, and a stored config trains as it did."""

import json
import shutil

import pytest

from jagline.trainer import Recommender, evaluate, tune

from support import FIXTURES, released
from support.make_search_fixture import SEARCH

PROMISED = json.loads(released.INTERFACE.read_text())
CURVES = json.loads(released.CURVES.read_text())
RETRIEVAL_CURVES = json.loads(released.RETRIEVAL_CURVES.read_text())


@pytest.fixture(scope="module")
def today():
    return released.interface()


def test_released_functions_and_classes_keep_their_arguments(today):
    found = today["exports"]
    assert not PROMISED["exports"].keys() - found.keys()
    for name, arguments in PROMISED["exports"].items():
        assert [argument for argument in found[name] if argument in arguments] == arguments, name


def test_the_pinned_release_kept_the_first_ones_commands_keys_and_routes():
    first = json.loads(released.FIRST_INTERFACE.read_text())
    for kind in ("commands", "keys", "routes"):
        assert set(first[kind]) <= set(PROMISED[kind])


def test_released_commands_keep_their_flags(today):
    for command, flags in PROMISED["commands"].items():
        assert set(flags) <= set(today["commands"][command]), command


@pytest.mark.parametrize("kind", ["keys", "routes"])
def test_released_config_keys_and_routes_stay(today, kind):
    assert PROMISED[kind] and not set(PROMISED[kind]) - set(today[kind])


@pytest.mark.parametrize("head", CURVES)
def test_a_stored_config_follows_its_golden_curve(head, tmp_path):
    golden = CURVES[head]
    found = released.curve(golden["config"], tmp_path / "run")
    # Other processors round otherwise, and Adam magnifies that.
    assert found["losses"] == pytest.approx(golden["losses"], rel=2e-4)
    assert found["valid_logloss"] == pytest.approx(golden["valid_logloss"], rel=2e-4)


@pytest.mark.parametrize("head", RETRIEVAL_CURVES)
def test_a_stored_retrieval_config_follows_its_golden_curve(head, tmp_path):
    golden = RETRIEVAL_CURVES[head]
    found = released.retrieval_curve(golden["config"], tmp_path / "run")
    assert found["losses"] == pytest.approx(golden["losses"], rel=2e-4)
    assert found["valid"] == pytest.approx(golden["valid"], rel=2e-4)


def test_a_stored_retrieval_publication_gives_the_same_lists():
    stored = FIXTURES / "retrieval_publication_format_1"
    assert any(path.name.endswith("delta") for path in (stored / "live").iterdir())
    model = Recommender.load(stored / "live")
    for request in json.loads((stored / "lists.json").read_text()):
        items, scores = model.recommend(request["history"], top_k=5)
        assert list(items) == request["items"]
        assert list(scores) == pytest.approx(request["scores"], abs=1e-5)


@pytest.mark.slow
def test_a_stored_search_keeps_its_trials_and_goes_on(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "search_format_1", tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")
    with open("result.json") as file:
        stored = json.load(file)
    assert evaluate("search/best", "valid.parquet")["auc"] == pytest.approx(stored["metrics"]["valid"]["auc"])
    found = tune(**SEARCH, trials=len(stored["trials"]) + 1)
    assert found["trials"][:-1] == stored["trials"]
    assert found["trials"][-1]["state"] == "complete"
