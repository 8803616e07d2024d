"""Writes a server's state, as a SQLite file and as Valkey's keys. Run it once per format, and never again.

PYTHONPATH=tests python -m support.make_state_fixture
"""

import json
import tempfile

from jagline.trainer.serving.state.store import FORMAT

from support import FIXTURES
from support.serving import serving
from support.valkey import Valkey

MODEL = FIXTURES / "source_format_1"


def fill(state):
    with serving(MODEL / "bundle", state=state, events=MODEL / "log.parquet") as (client, _):
        client.post("/events", json={"rows": [{"who": "late", "what": "i3", "when": 5}] * 2}).raise_for_status()
        client.post("/items", json={"rows": [{"what": "i4", "sale": True}, {"what": "new"}]}).raise_for_status()
        client.delete("/users/u0").raise_for_status()


def keys_of(client):
    def text(values):
        return [value.decode() for value in values]

    found = {"zset": {}, "hash": {}, "set": {}}
    for key in sorted(text(client.keys())):
        if (kind := client.type(key).decode()) == "zset":
            found[kind][key] = {name.decode(): score for name, score in client.zrange(key, 0, -1, withscores=True)}
        elif kind == "hash":
            found[kind][key] = dict(map(text, client.hgetall(key).items()))
        else:
            found[kind][key] = text(client.smembers(key))
    return found


if __name__ == "__main__":
    out = FIXTURES / f"state_format_{FORMAT}"
    out.mkdir()
    fill(out / "state.db")
    with tempfile.TemporaryDirectory() as folder:
        valkey = Valkey(folder)
        try:
            fill(valkey.url)
            (out / "valkey.json").write_text(json.dumps(keys_of(valkey.client)) + "\n")
        finally:
            valkey.kill()
