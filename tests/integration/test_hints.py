"""Whatever key a message about the data suggests exists, and setting it does what the message says."""

import logging
import re

import pyarrow as pa
import pytest

from jagline.batches.schema.explain import summary
from jagline.batches.schema.fit import fit
from jagline.configs.common.errors import UserError
from jagline.configs.reference import reference
from jagline.trainer.runs.inputs import job_config, open_rows

from support import TESTS


def text(header, *cells, separator=","):
    rows = (f"{cells[n % len(cells)]}{separator}{n // 3 % 2}" for n in range(24))
    return "\n".join([*filter(None, [header and f"{header}{separator}y"]), *rows, ""])


def table(**columns):
    return pa.table({name: values * (24 // len(values)) for name, values in columns.items()} | {"y": [0, 1] * 12})


HISTORY = [[1, 2, 3], [2, 4]]
# The data, the keys that bring the message about, and the remedy, whose key the message must name.
CASES = [
    (table(hist=HISTORY), [], "sequences.hist.newest=last"),
    (table(**{"user.hist": HISTORY}), [], "sequences.user.hist.newest=first"),
    (table(hist=HISTORY, ages=HISTORY, n=[1, 2]), ["sequences.h={columns: hist, times: ages}"], "data.time=n"),
    (table(**{"user.taste": [[0.5] * 5000, [0.25] * 5000]}), [], "features.user.taste.length=8"),
    (table(x=["1^2", "3"]), [], "data.text.strings=x"),
    (table(x=[1, 2, 3]), ["data.split=user"], "data.group=x"),
    (table(x=[1, 2, 3]), ["data.split=time"], "data.time=x"),
    (text("x", "1|2", "3"), [], "data.text.strings=x"),
    (text("x", "01/02/2024", "03/04/2024"), [], "data.text.day_first=true"),
    (text("x", "01/02/2024", "03/04/2024"), [], "data.text.strings=x"),
    (text("x", "1,234", "5", separator="\t"), [], "data.text.decimal=comma"),
    (text("x", '"3,51"', "4"), [], "data.text.lists={x: comma}"),
    (text("x", "3,5", "4", separator="\t"), [], "data.text.lists={x: comma}"),
    (text("x", "1", "2", "3", "oops"), [], "data.text.nulls=[oops]"),
    (text("x", "NA", "EU"), [], "data.text.nulls=[]"),
    (text(None, "1", "2"), [], "data.text.columns=[x, y]"),
    ("1,y\n" + text(None, "1", "2").replace("0\n", "y\n").replace(",1\n", ",n\n"), [], "data.text.header=true"),
    (text("x", '"open', "shut"), [], "data.text.quoting=none"),
    ("a,b;y\n" + text(None, "a,b", "c,d", separator=";"), [], "data.text.separator=semicolon"),
    (text("x", "Ödön", "Győr").encode("cp1250"), [], "data.text.encoding=cp1250"),
]


@pytest.mark.parametrize(("data", "keys", "remedy"), CASES, ids=[str(case[2]) for case in CASES])
def test_a_hint_works(tmp_path, caplog, data, keys, remedy):
    if not isinstance(data, pa.Table):
        (tmp_path / "rows.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
        data = tmp_path / "rows.csv"

    def said(*more):
        config, _ = job_config(None, ["data.label=y", *keys, *more], train=data)
        caplog.clear()
        with caplog.at_level(logging.INFO, "jagline"):
            return "\n".join([*summary(fit(open_rows(data, config), config)), *caplog.messages])

    try:
        before = said()
    except UserError as error:
        before = str(error)
    key = remedy.partition("=")[0]
    assert key in before
    assert key not in said(remedy)


def test_every_key_that_a_message_names_exists():
    known = {re.sub(r"\.NAME|\[\]", "", key) for key in re.findall(r"(?m)^\| `([^`]+)`", reference())}
    known |= {key.rsplit(".", cut)[0] for key in known for cut in (1, 2)}
    sections = "data|features|sequences|tasks|embedding|train|publish|checkpoint"
    named = set()
    for package in ("batches", "configs", "embeddings", "trainer"):
        for path in (TESTS.parent / package).rglob("*.py"):
            strings = (own for line in path.read_text().splitlines() for own in line.split('"')[1::2])
            for sentence in filter(re.compile(r"\w \w").search, strings):
                plain = re.sub(r"\{[^}]*\}", "", re.sub(r"\.\{[^}]*\}\.(?=\w)", ".", sentence))
                named |= set(re.findall(rf"(?<=[ (])(?:{sections})(?:\.[a-z_]+)+\b(?![(.]\w|\()", plain))
    assert len(named) > 40
    assert {key for key in named - known if not key.endswith((".parquet", ".json", ".csv"))} == set()
