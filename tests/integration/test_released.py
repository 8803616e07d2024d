"""The two promises: released names stay, and a stored config trains as it did."""

import json

import pytest

from support import released

PROMISED = json.loads(released.INTERFACE.read_text())
CURVES = json.loads(released.CURVES.read_text())


@pytest.fixture(scope="module")
def today():
    return released.interface()


def test_released_functions_and_classes_keep_their_arguments(today):
    found = today["exports"]
    assert not PROMISED["exports"].keys() - found.keys()
    for name, arguments in PROMISED["exports"].items():
        assert [argument for argument in found[name] if argument in arguments] == arguments, name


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
