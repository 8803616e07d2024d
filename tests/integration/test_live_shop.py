"""examples/live_shop.py: a log, a live day behind a real server, and the next day's model."""

import json
import runpy

from support import TESTS


def test_the_next_day_s_model_learns_from_what_the_server_collected(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "examples")
    main = runpy.run_path(str(TESTS.parent / "examples" / "live_shop.py"))["main"]
    main(tmp_path / "shop", 1200, "train.epochs=1", "train.tensorboard=false", "events.sources=[item_knn]")
    guest, shopper, sold_out, alike, day, written, later = map(json.loads, capsys.readouterr().out.splitlines())

    def tents(answer):
        return sum(item == "sku-new" or int(item.removeprefix("sku-")) < 50 for item in answer["items"])

    assert {reason["item"] for reason in guest["reasons"]} == {None}
    assert 1 <= tents(shopper) <= 3 and {"sku-0", "sku-1"} & {reason["item"] for reason in shopper["reasons"]}
    assert shopper["items"][0] not in sold_out["items"] and len(sold_out["items"]) == 5 == tents(alike)
    assert (written["events"], written["items"]) == (written["logged"] + day["added"], 1001)
    assert later["items"] == ["sku-new"] and later["reasons"][0]["source"] != "content"
