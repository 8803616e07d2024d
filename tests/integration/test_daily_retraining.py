"""examples/daily_retraining.py: five days of drift, with a real server and a client."""

import json
import runpy

from support import TESTS


def test_no_request_fails_and_the_broken_day_is_never_served(tmp_path, capsys):
    runpy.run_path(str(TESTS.parent / "examples" / "daily_retraining.py"))["main"](tmp_path / "days")
    first, second, broken, wider, last = days = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert last["failed"] == 0 and first["requests"] < broken["requests"] < wider["requests"] < last["requests"]
    assert broken["kept_parent"] and broken["held_back"] and broken["new_models_served"] == 0
    assert all(day["new_models_served"] and not day["held_back"] for day in (second, wider, last))
    assert min(day["served_auc"] for day in days) > 0.8 and last["served_auc"] > second["served_auc"]
