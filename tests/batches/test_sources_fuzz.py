"""Seeded properties and bounded fuzzing: any input ends in the right rows or in a `UserError`."""

import contextlib
import csv
import io
import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jagline.batches.sources.opening import open_source
from jagline.batches.sources.text import decoding
from jagline.configs.common.errors import UserError
from jagline.configs.text import TextConfig

from support.forms import FORMS, read_all, sample_table

seeded = settings(
    max_examples=80, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
SEEDS = range(1)
TOKENS = [
    *",;|\t \"'\\\n\r[]{}().-+#%$:/eETZ0019",
    "\n",
    "é",
    "\0",
    "::",
    "NA",
    "true",
    "12:30",
    "2024-01-02",
    "1,5",
    "9" * 20,
]


def read_or_refuse(location, config=None):
    """The rows, or None if they are refused."""
    with contextlib.suppress(UserError):
        source = open_source(location, config)
        table = read_all(source)
        source.row_bytes(source.schema.names)
        assert not table.num_columns or len(table) == source.rows
        return table


@seeded
@given(
    rows=st.lists(
        st.tuples(
            st.integers(-(2**63), 2**63 - 1),
            st.none() | st.floats(allow_nan=False),
            st.text('ab ,;|\t"\\\n#é', max_size=8).map("<{}>".format),
            st.lists(st.integers(0, 2**40), max_size=4),
        ),
        min_size=1,
        max_size=25,
    ),
    separator=st.sampled_from(",;|\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    block=st.integers(150, 400),
)
def test_what_python_writes_is_read_back(tmp_path, monkeypatch, rows, separator, quoting, ending, encoding, block):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", block)
    out = io.StringIO()
    csv.writer(out, delimiter=separator, quoting=quoting, lineterminator=ending).writerows(["nftl", *rows])
    (tmp_path / "rows.csv").write_bytes(out.getvalue().encode(encoding))
    table = read_all(open_source(tmp_path / "rows.csv", TextConfig(strings=["t"])))
    assert [tuple(row.values()) for row in table.to_pylist()] == rows


@pytest.mark.parametrize("seed", SEEDS)
def test_random_text(tmp_path, seed):
    rng = random.Random(seed)
    settings = [{}, {}, {"header": True}, {"separator": " "}, {"quoting": "backslash"}, {"skip_lines": 1}]
    settings += [{"lists": {"*": "|"}}, {"decimal": "comma"}, {"quoting": "none"}, {"encoding": "utf-16"}]
    read = 0
    for _ in range(300):
        (tmp_path / "rows.csv").write_text("".join(rng.choices(TOKENS, k=rng.randrange(30))), "utf-8")
        read += read_or_refuse(tmp_path / "rows.csv", TextConfig(**rng.choice(settings))) is not None
    assert 100 < read < 200


@pytest.mark.parametrize("seed", SEEDS)
def test_random_cells(tmp_path, seed):
    rng = random.Random(seed)
    tokens = [token for token in TOKENS if token not in "\0\r"]
    for _ in range(200):
        cells = ["".join(rng.choices(tokens, k=rng.randrange(1, 6))) for _ in range(rng.randrange(1, 3))]
        with (tmp_path / "rows.csv").open("w", encoding="utf-8") as out:
            csv.writer(out).writerows([("n", "x"), *enumerate(rng.choice(["{}", "[{}]"]).format(c) for c in cells)])
        assert read_all(open_source(tmp_path / "rows.csv"))["n"].to_pylist() == list(range(len(cells)))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("form", ["parquet", "decimals", "european", "gzip", "xz", "zip", "utf16", "json_lines"])
def test_damaged_files(tmp_path, form, seed):
    rng = random.Random(seed)
    path = tmp_path / FORMS[form](sample_table(6), tmp_path)
    intact = path.read_bytes()
    clean = read_or_refuse(path)
    assert len(clean) == 6
    for _ in range(150 if path.suffix == ".parquet" else 15):
        data = bytearray(intact)
        for _ in range(rng.randrange(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + 1] = rng.choice(
                [rng.randbytes(1), bytes([data[at] ^ 1 << rng.randrange(8)]), rng.choice(TOKENS).encode()[:1]]
            )
        path.write_bytes(data if rng.random() < 0.9 else data[: rng.randrange(len(data))])
        table = read_or_refuse(path)
        if form in ("gzip", "xz", "zip"):  # these have checksums
            assert table is None or table == clean
