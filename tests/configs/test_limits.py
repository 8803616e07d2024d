"""Configs that are huge or endless, each refused in a process whose memory and CPU time are capped."""

import json
import sys

from support import finish, start

REFUSALS = r"""
import json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
from pathlib import Path
from jagline.configs import UserError, load_config

def file(text):
    path = Path(sys.argv[1], f"{len(text)}.yaml")
    path.write_text(text)
    return [path]

deep = {}
for _ in range(100_000):
    deep = {"a": deep}
endless = {}
endless["train"] = endless
wide = ["a"]
for _ in range(12):
    wide = [wide] * 10
cases = {
    "long list": file("data: {ignore: [" + "a," * 300_000 + "]}\nbogus: 1"),
    "too many values": file("data: {ignore: [" + "a," * 4_000_000 + "]}"),
    "repeated text": file("a: &a " + "x" * 4_000_000 + "\ndata: {ignore: [" + "*a," * 500_000 + "]}"),
    "long key": file("? " + "ab" * 4_000_000 + "\n: 1"),
    "nested file": file("- " * 4_000_001),
    "long size": [None, {"data.cache": "1" + " " * 1_000_000 + "x"}],
    "deep key": [None, ["a." * 1_000_000 + "b=1"]],
    "deep options": [None, {"model.options": deep}],
    "deep mapping": [deep],
    "endless mapping": [endless],
    "wide mapping": [{"data": {"ignore": wide}}],
}
messages = {}
for name, arguments in cases.items():
    try:
        load_config(*arguments)
    except UserError as error:
        messages[name] = str(error)
print(json.dumps(messages))
"""
EXPECTED = {
    "long list": "unknown key 'bogus'",
    "too many values": "over 1,000,000 values",
    "repeated text": "8 MiB of text",
    "long key": "unknown key 'abab",
    "nested file": "deeper than 32",
    "long size": "512MB",
    "deep key": "deeper than 32",
    "deep options": "deeper than 32",
    "deep mapping": "deeper than 32",
    "endless mapping": "deeper than 32",
    "wide mapping": "over 1,000,000 values",
}


def test_each_is_refused_in_a_short_message(tmp_path):
    messages = json.loads(finish(start([sys.executable, "-P", "-c", REFUSALS, tmp_path])).stdout)
    assert messages.keys() == EXPECTED.keys()
    for name, message in messages.items():
        assert EXPECTED[name] in message and len(message) < 1000, name
