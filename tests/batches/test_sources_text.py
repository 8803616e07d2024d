"""Text files whose types, headers and faults need judgement."""

import gzip
import os
import re
import subprocess
import sys
from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest
from pydantic import ValidationError

from jagline.batches.sources import limits
from jagline.batches.sources.opening import open_source
from jagline.batches.sources.text import decoding
from jagline.configs.common.errors import UserError
from jagline.configs.contract import Contract
from jagline.configs.text import TextConfig

from support.forms import read_all


@pytest.fixture
def opened(tmp_path):
    def open_text(content, text_columns=(), **config):
        path = tmp_path / "rows.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return open_source(path, TextConfig(**config), text_columns)

    return open_text


def one_column(cells, separator=","):
    quoted = ('"{}"'.format(cell.replace('"', '""')) for cell in cells)
    return f"n{separator}x\n" + "".join(f"{row}{separator}{cell}\n" for row, cell in enumerate(quoted))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "-2", "+3", "", "-"], [1, -2, 3, None, None]),
        (["18446744073709551615", "1"], [2**64 - 1, 1]),
        (["9007199254740993.0", "1.0"], [2**53 + 1, 1]),
        (["18446744073709551616", "1"], None),
        (["18446744073709551615", "-1"], None),
        (["1234567890123456789", "1.23457E+18"], None),
        (["1650000321.1650000901", "1650000321.1650000902"], None),
        (["0.12345678901234567891", "12.500000000000000000"], [0.12345678901234568, 12.5]),
        (["1234567890.1650000010", "1234567890.1650000020"], None),
        (["the red one", "a blue"], None),
        (words := ["a b c", "b a", "c", "a c", "c b a", "b", "a"], [cell.split() for cell in words]),
        (["12^34", "5"], [[12, 34], [5]]),
        (["x^2 + 1", "y"], None),
        (["SW1A 1AA", "EC1A 1BB"], None),
        (["007", "7"], None),
        (["0x1F", "12"], None),
        (["12345678", "1234e567"], None),
        (["89e10234", "12345678"], None),
        (["1e5", "2.5E-3", ".5", "-inf", "NaN"], [1e5, 0.0025, 0.5, -np.inf, None]),
        (
            ["1,234.5", "12", "$3", "(4)", "5-", "\uff11\uff0e\uff15"],
            [1234.5, 12.0, 3.0, -4.0, -5.0, 1.5],
        ),
        (["1.234,5", "1\u00a0000,25 €"], [1234.5, 1000.25]),
        (["1,234", "12", "1,000,000"], [1234.0, 12.0, 1e6]),
        (["12%", "0.7 %"], [0.12, 0.007]),
        (["TRUE", "false", "null"], [True, False, None]),
        (["yes", "none", "-"], None),
        (["1.2.3", "1.10.0"], None),
        (["192.168.100.200", "10.100.100.100"], None),
        (["030 1234", "089 5678"], None),
        (["Mozilla/5.0 (X11; Linux)", "curl"], None),
        (["Home | Shop", "Cart"], None),
        (["Paris, France", "Rome"], None),
        (["a=1;b=2", "a=3"], None),
        (["[[1], [2]]", "[[3]]"], None),
        (["2024-02-30", "2024-01-01"], None),
        (["2024-02-29", "2024-03-01T01:02:03.5Z"], [datetime(2024, 2, 29), datetime(2024, 3, 1, 1, 2, 3, 500000)]),
        (["2024-03-01 01:00:00 UTC", "2024-03-01 01:00-0130"], [datetime(2024, 3, 1, 1), datetime(2024, 3, 1, 2, 30)]),
        (["13/2/2024", "1/2/2024"], [datetime(2024, 2, 13), datetime(2024, 2, 1)]),
        (["2/13/24 12:05 AM", "1/2/99 12:05 PM"], [datetime(2024, 2, 13, 0, 5), datetime(1999, 1, 2, 12, 5)]),
        (["March 5, 2024", "Dec 25, 2023"], [datetime(2024, 3, 5), datetime(2023, 12, 25)]),
        (["1|2|3", "4", ""], [[1, 2, 3], [4], None]),
        (["Action|Film Noir", "Drama"], [["Action", "Film Noir"], ["Drama"]]),
        (["1|2|", "3|"], [[1, 2], [3]]),
        (["(1, 2)", "(3,)", "[np.int64(4)]"], [[1, 2], [3], [4]]),
        (["3,5", "4"], [3.5, 4.0]),
        (["a;b", "c"], [["a", "b"], ["c"]]),
        (["01|02", "3"], [["01", "02"], ["3"]]),
        (["[1, null]", "[]", "[2.5]"], [[1.0, None], [], [2.5]]),
        (["['a, b', \"it's\"]", '["caf\\u00e9"]', "[]"], [["a, b", "it's"], ["café"], []]),
        (["['a' 'b']", "['c']"], [["a", "b"], ["c"]]),
    ],
    ids=str,
)
def test_cells(opened, cells, expected):
    """None expects the cells unchanged, as text."""
    assert repr(read_all(opened(one_column(cells)))["x"].to_pylist()) == repr(expected or cells)


@pytest.mark.parametrize(
    ("cells", "key", "value", "expected"),
    [
        (["01/02/2024", "03/04/2024"], "day_first", True, [datetime(2024, 2, 1), datetime(2024, 4, 3)]),
        (["01/02/2024", "03/04/2024"], "day_first", False, [datetime(2024, 1, 2), datetime(2024, 3, 4)]),
        (["1,234", "5"], "decimal", "comma", [1.234, 5]),
        (["1,234", "5"], "decimal", "point", [1234, 5]),
        (["1,234", "5"], "strings", ["X"], ["1,234", "5"]),
        (["3,51", "4"], "lists", {"x": ","}, [[3, 51], [4]]),
        (["101,102,103", "104"], "lists", {"*x": "comma"}, [[101, 102, 103], [104]]),
    ],
)
def test_an_ambiguous_column_names_the_key_that_settles_it(opened, cells, key, value, expected):
    content = one_column(cells, "," if key == "lists" else "\t")
    with pytest.raises(UserError, match=rf"'x' of .*rows.csv has '{cells[0]}'.*data\.text\.{key}"):
        opened(content)
    assert read_all(opened(content, **{key: value}))["x"].to_pylist() == expected


def test_columns_tell_about_each_other(opened):
    row = read_all(opened("a\tb\tc\td\n1,234\t-0,5\t01/02/2024\t31/01/2024\n")).to_pylist()[0]
    assert (row["a"], row["c"]) == (1.234, datetime(2024, 2, 1))
    assert read_all(opened('a,b\n"3,5",0.5\n'))["a"].to_pylist() == [[3, 5]]
    with pytest.raises(UserError, match=r"'1\.200'.*data\.text\.decimal"):
        opened("a;b\n1.200;0,5\n")
    assert read_all(opened("a;b\n1.200;0,5\n", decimal="comma")).to_pylist() == [{"a": 1200, "b": 0.5}]


def test_the_last_value_of_the_last_file_counts(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 500)
    body = "a,b,c,d\n" + "".join(f"{row},{row},{row},\n" for row in range(200))
    (tmp_path / "1.csv").write_text(body)
    (tmp_path / "2.csv").write_text(body + "0.5,oops,1|2,word\n")
    source = open_source(tmp_path)
    assert source.schema.types == [pa.float64(), pa.string(), pa.list_(pa.int64()), pa.string()]
    assert len(source.row_groups) > 6
    assert read_all(source).to_pylist()[3] == {"a": 3.0, "b": "3", "c": [3], "d": None}
    assert re.search(r"'b' .* because of 'oops'.*data\.text\.nulls", caplog.text)


def test_columns_known_as_text_stay_text(opened):
    source = opened("A,b,c,d\n1e5,1|2,,2024-01-01\n12,3,,2024-01-02\n", text_columns=["a", "b", "c", "d"])
    assert source.schema.types == [pa.string(), pa.list_(pa.string()), pa.string(), pa.string()]
    assert read_all(source)["A"].to_pylist() == ["1e5", "12"]


def test_columns_known_as_lists_are_lists_and_no_others(tmp_path):
    (tmp_path / "one.csv").write_text("a,b,c,d,e,y\n12 345,7,,AC|DC,Film Noir,1\n")
    source = open_source(tmp_path, text_columns=["d", "e"], contract=Contract(lists=["a", "B", "c", "e"]))
    row = {"a": [12, 345], "b": [7], "c": None, "d": "AC|DC", "e": ["Film Noir"], "y": 1}
    assert read_all(source).to_pylist() == [row]


def test_null_spellings_can_be_chosen(opened):
    content = "country,n\nNA,-999\nDE,5\n,NA\n"
    assert read_all(opened(content)).to_pydict() == {"country": [None, "DE", None], "n": [-999, 5, None]}
    assert read_all(opened(content, nulls=[-999])).to_pydict() == {"country": ["NA", "DE", None], "n": [None, 5, None]}


@pytest.mark.parametrize("rows", [1, 3, 400])
def test_criteo_raw_format(opened, rows):
    rng = np.random.default_rng(rows)
    ids = ["68fd1e64", "12345678", "00012345", "1234e567", "80e26c9b", "05db9164", None]
    expected = [
        [int(rng.integers(2))]
        + [None if rng.random() < 0.4 else int(rng.integers(-2, 900)) for _ in range(13)]
        + [ids[rng.integers(len(ids))] for _ in range(26)]
        for _ in range(rows)
    ]
    lines = ["\t".join("" if cell is None else str(cell) for cell in row) for row in expected]
    source = opened("\n".join(lines) + "\n")
    found = [list(row.values()) for row in read_all(source).to_pylist()]
    assert [list(map(str, row)) for row in found] == [list(map(str, row)) for row in expected]
    assert rows < 400 or source.schema.types == [pa.int64()] * 14 + [pa.string()] * 26
    with pytest.raises(UserError, match=r"column_1 to column_40.*data\.text\.columns"):
        source.require("label")


@pytest.mark.parametrize(
    ("content", "config", "expected"),
    [
        ("a,b\n", {}, {"a": [], "b": []}),
        ("a\n1\n2", {}, {"a": [1, 2]}),
        ("full name\nAda King\nAlan\n", {}, {"full name": ["Ada King", "Alan"]}),
        ("1,2\n3,4\n", {}, {"column_1": [1, 3], "column_2": [2, 4]}),
        ("1,2\n3,4\n", {"header": True}, {"1": [3], "2": [4]}),
        ("1,x\n3,y\n", {"columns": ["a", "b"]}, {"a": [1, 3], "b": ["x", "y"]}),
        ("p,q\n1,2\n", {"columns": ["a", "b"]}, {"a": [1], "b": [2]}),
        ("b,a\n1,2\n", {"columns": ["a", "b", "label"]}, {"a": [2], "b": [1]}),
        ("May,,\n1,2,x\n", {}, {"column_1": ["May", "1"], "column_2": [None, 2], "column_3": [None, "x"]}),
        (
            "oops,9,1\n1,2,0\n3,4,1\n",
            {},
            {"column_1": ["oops", "1", "3"], "column_2": [9, 2, 4], "column_3": [1, 0, 1]},
        ),
        ("red,yes\nblue,yes\n", {}, {"column_1": ["red", "blue"], "column_2": ["yes", "yes"]}),
        ("colour,ok\nred,yes\nblue,yes\n", {}, {"colour": ["red", "blue"], "ok": ["yes", "yes"]}),
        ("y,2023,2024\n1,5,6\n0,7,8\n", {}, {"y": [1, 0], "2023": [5, 7], "2024": [6, 8]}),
        ("0,1,2,3\n5,6,7,1\n", {}, {"0": [5], "1": [6], "2": [7], "3": [1]}),
        ("# a,b\n1,2\n3,4\n", {}, {"a": [1, 3], "b": [2, 4]}),
        ("#f00,1\n#0f0,2\n", {}, {"column_1": ["#f00", "#0f0"], "column_2": [1, 2]}),
        (
            "1,,,\n2,3,4,5\n",
            {},
            {"column_1": [1, 2], "column_2": [None, 3], "column_3": [None, 4], "column_4": [None, 5]},
        ),
        ("Report, May\na,b\n1,2\n3,4\n", {}, {"a": [1, 3], "b": [2, 4]}),
        ("7,8\na,b\n1,2\n", {"skip_lines": 1}, {"a": [1], "b": [2]}),
        (",a,b\n0,5,x\n1,6,y\n", {}, {"a": [5, 6], "b": ["x", "y"]}),
        ('"a" "b"\n"1" 5 6\n"2" 7 8\n', {"separator": "space"}, {"a": [5, 7], "b": [6, 8]}),
        ("a,b\n1,2,\n3,4,\n", {}, {"a": [1, 3], "b": [2, 4]}),
        ("a,b,\n1,2\n3,4\n", {}, {"a": [1, 3], "b": [2, 4]}),
        ("a   b\n 1  2\n33  4 \n", {}, {"a": [1, 33], "b": [2, 4]}),
        ("a,b\nkg,m\n1,2\n3,4\n5,6\n", {}, {"a": [1, 3, 5], "b": [2, 4, 6]}),
        ("a,b\n1,2\n3,4\nTotal,6\n(2 rows)\n", {}, {"a": [1, 3], "b": [2, 4]}),
        (
            "n,city\nguest,Rome\n1,Rome\n2,Oslo\n3,Oslo\n",
            {},
            {"n": ["guest", "1", "2", "3"], "city": ["Rome", "Rome", "Oslo", "Oslo"]},
        ),
        ("a,b,y\nx,1,1\nz,2,1\nTotal,,1\n", {}, {"a": ["x", "z", "Total"], "b": [1, 2, None], "y": [1, 1, 1]}),
        ("a,b,y\nx,1,1\nz,2,1\nTotal,,2\n", {}, {"a": ["x", "z"], "b": [1, 2], "y": [1, 1]}),
        (
            "a\tb\tc\n1\n2\tx\n3\n4\ty\t5\n",
            {},
            {"a": [1, 2, 3, 4], "b": [None, "x", None, "y"], "c": [None, None, None, 5]},
        ),
        ("a\tb\n1\n2\n", {}, {"a": [1, 2], "b": [None, None]}),
        ("1\t2\n3\t4\tx\n5\t6\n", {}, {"column_1": [1, 3, 5], "column_2": [2, 4, 6], "column_3": [None, "x", None]}),
        ('# exported\n// today\n{"a": 1}\n# more\n{"a": 2}\n', {}, {"a": [1, 2]}),
        ('```json\n{"a": 1}\n```\n', {}, {"a": [1]}),
        ("#id,n\n#1,2\n#3,4\n", {}, {"#id": ["#1", "#3"], "n": [2, 4]}),
        ("#a,x\n#b,x\nc,y\n", {"columns": ["tag", "k"]}, {"tag": ["#a", "#b", "c"], "k": ["x", "x", "y"]}),
        ("# tags\n#a\n#b\nc\n", {"columns": ["tag"], "header": False}, {"tag": ["#a", "#b", "c"]}),
        ("#made\n# by, hand\ntag,n,m\n#a,1,2\n#end\n", {}, {"tag": ["#a"], "n": [1], "m": [2]}),
        ("tag\tn\n#a\t1\n#b\n# a note\nc\t3\n", {}, {"tag": ["#a", "#b", "c"], "n": [1, None, 3]}),
        ("user,item,t\nu,a,1\nv,b,2\nw,a,4\nTotal,,\n", {}, {"user": [*"uvw"], "item": [*"aba"], "t": [1, 2, 4]}),
        ("user,item,t\nu,5,1\nv,7,2\nTOTAL:,12,3\n", {}, {"user": [*"uv"], "item": [5, 7], "t": [1, 2]}),
        ("k;user;x\na;u;1,5\nb;v;2,25\n;Summe;3,75\n", {}, {"k": [*"ab"], "user": [*"uv"], "x": [1.5, 2.25]}),
        ("user,t\nTotal,1\nv,2\nTotal,3\n", {}, {"user": ["Total", "v", "Total"], "t": [1, 2, 3]}),
        ("a,b\n'=1,2\n", {}, {"a": ["'=1"], "b": [2]}),
        ("ORCID,n\nx,1\n", {}, {"ORCID": ["x"], "n": [1]}),
        ("a,b\nShell,2\nTotal,4\n", {}, {"a": ["Shell", "Total"], "b": [2, 4]}),
        ("1,5;2,5\n3,5;4\n", {}, {"column_1": [1.5, 3.5], "column_2": [2.5, 4]}),
        ('a,b\n1,5" disk\n2,"x\r\ny"\n', {}, {"a": [1, 2], "b": ['5" disk', "x\ny"]}),
        ('a\tb\n1\t"Weird Al" Y\n2\t"open\n3\tz\n', {}, {"a": [1, 2, 3], "b": ['"Weird Al" Y', '"open', "z"]}),
        ("a,b\n1,東京\n".encode("shift_jis"), {"encoding": "shift_jis"}, {"a": [1], "b": ["東京"]}),
        (
            '{"u": {"id": 99999999999999999999}, "e": [{"k": "a"}, {"k": "b,c"}]}\n\n{"u": {"id": 1}}\n',
            {},
            {"u.id": ["99999999999999999999", "1"], "e.k": [["a", "b,c"], None]},
        ),
    ],
    ids=repr,
)
def test_table_shapes(opened, content, config, expected):
    assert read_all(opened(content, **config)).to_pydict() == expected


def test_a_total_adds_up_over_all_blocks(opened, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 64)
    body = "user,n\n" + "".join(f"u{n},{n}\n" for n in range(100))
    assert [opened(f"{body}Total,{last}\n").rows for last in (4950, 4951)] == [100, 101]


def test_a_legacy_byte_far_into_the_file(opened, monkeypatch, caplog):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 64)
    assert read_all(opened(b"a,b\n" + b"1,x\n" * 99 + b"2,caf\xe9"))["b"][-1].as_py() == "café"
    assert "data.text.encoding" in caplog.text


def test_the_encoding_never_changes_within_a_file(opened, monkeypatch):
    monkeypatch.setattr(decoding, "SAMPLE_BYTES", 64)
    content = b"a,b\n" + b"1,x\n" * 99 + b"2,caf\xe9"
    with pytest.raises(UserError, match=r"not valid utf_8 near line .*data\.text\.encoding"):
        opened(content)
    assert read_all(opened(content, encoding="cp1252"))["b"][-1].as_py() == "café"
    for shift in range(4):  # the sample ends within a character
        text = "x" * shift + "東京" * 40
        assert read_all(opened(f"a,b\n1,{text}\n"))["b"].to_pylist() == [text]


@pytest.mark.timeout(120)
@pytest.mark.slow
def test_the_ranks_of_a_machine_parse_a_file_once(tmp_path):
    """Each process says whether it tokenised, and then holds its source until the test closes its input."""
    script = (
        "import sys; from jagline.batches.sources.opening import open_source\n"
        "from jagline.batches.sources.text import source as text\n"
        "calls, split = [], text.split_cells\n"
        "text.split_cells = lambda *given: calls.append(1) or split(*given)\n"
        "source = open_source(sys.argv[1])\n"
        "print(len(calls), next(source.read(source.row_groups[0], ['b'], 9)).to_pydict(), flush=True); sys.stdin.read()"
    )
    (tmp_path / "rows.csv").write_text("a,b\n1,x\n2,y\n")
    (scratch := tmp_path / "scratch").mkdir()
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    options["env"] = os.environ | {"LOCAL_WORLD_SIZE": "3", "TMPDIR": str(scratch)}
    ranks = [subprocess.Popen([sys.executable, "-c", script, tmp_path / "rows.csv"], **options) for _ in range(3)]
    try:
        said = sorted(rank.stdout.readline() for rank in ranks)
    finally:
        for rank in ranks:
            rank.communicate(timeout=60)
    assert said == [f"{calls} {{'b': ['x', 'y']}}\n" for calls in (0, 0, 1)]
    assert not list(scratch.iterdir())


def test_later_files_without_a_header_continue_the_first(tmp_path):
    for name, content in {"xaa": "a,b\n1,x\n", "xab": "2,y\n", "xac": "B,A\nz,3\n"}.items():
        (tmp_path / name).write_text(content)
    assert read_all(open_source(tmp_path)).to_pydict() == {"a": [1, 2, 3], "b": ["x", "y", "z"]}


def test_unusable_columns_are_explained(tmp_path):
    (tmp_path / "1.csv").write_text("a,b,c,c\n1,2,3,4\n")
    (tmp_path / "2.csv").write_text("a,c,c\n1,3,4\n")
    source = open_source(tmp_path)
    assert source.schema.names == ["a"]
    with pytest.raises(UserError, match=r"'b' .*2\.csv lacks it"):
        source.require("b")
    with pytest.raises(UserError, match=r"'c' .*several columns"):
        source.require("c")


FAULTS = {
    "empty": (b"", "is empty"),
    "long row": (b"a,b\n1,2\n3,4\n\n5,6,7\n8,9\n", "Line 5 .* 3 cells"),
    "long row of tabs": (b"a\tb\n1\t2\n3\t4\n5\t6\t7\n", "Line 4 .* 3 cells"),
    "zero byte": (b"a,b\n1,2\n3,\0\n", "line 3 holds a zero byte"),
    "short row": (b"a,b,c\n1,2,3\n4,5,6\n7,8", "Line 4 .* 2 cells"),
    "short first row": (b"1,2\n1,2,3\n4,5,6\n7,8,9\n", "Line 1 .* 2 cells"),
    "short header": (b"a,b\n7,2,3\n4,5,6\n", "Line 1 .* 2 cells"),
    "open quote": (b'a,b\n1,x\n2,"y\n3,z\n', r"line 3 .*data\.text\.quoting"),
    "two open quotes": (b'a,b\n1,"x\n2,y\n3,"z\n4,w\n', r"line 2 .*data\.text\.quoting"),
    "two separators": (b"x,1;y\nz,2;w\n", r"data\.text\.separator"),
    "no known encoding": (b"a,b\n1,x\n2,\x81\n", r"line 3.*data\.text\.encoding"),
    "cut gzip": (gzip.compress(b"a,b\n" + b"1,2\n" * 999)[:-9], "cut short"),
    "binary": (bytes(range(256)), "neither Parquet nor text"),
    "feather": (b"ARROW1\0\0", "Feather"),
    "short row that starts with #": (b"a,b,c\nx,2,3\n#y,5\nz,8,9\n", "Line 3 .* 2 cells"),
    "a stray byte in UTF-8": ("a,b\n1,café\n".encode() + b"2,it\x92s\n", "mixes encodings: line 2"),
    "UTF-8 after Windows-1252": (b"a,b\n" + b"1,caf\xe9\n" * 99 + "2,München\n".encode(), "mixes encodings: line 101"),
    "python dicts": (b"{'a': 1, 'b': [1, 2]}\n{'a': 2, 'b': []}\n", "Python dicts .* not JSON"),
    "json array": (b'[\n {"a": 1}\n]', "one object per line"),
    "deep json": (b'{"a":' * 5000 + b"1" + b"}" * 5000, "nested more than"),
    "long line": (b"a,b\n" + b"x" * (limits.MAX_LINE_BYTES + 1), "Line 2 .* limit of 16 MiB"),
    "many columns": (b"1," * 3_000_000 + b"1\n", "limit is 20,000"),
    "many quoted columns": (b'"a",' * 100_000 + b"1\n", "limit is 20,000"),
    "long list": (b"a,b\n1," + b"1|" * limits.MAX_LIST_LENGTH + b"1\n", "'b' .* limit is 1,000,000"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_faults_and_limits_name_the_file_and_the_cause(opened, fault):
    content, message = FAULTS[fault]
    with pytest.raises(UserError, match=message) as caught:
        read_all(opened(content))
    assert "rows.csv" in str(caught.value)


def test_a_wrong_number_of_names_is_refused(opened):
    with pytest.raises(UserError, match=r"data\.text\.columns names 1 columns, but .* has 2"):
        opened("1,2\n3,4\n", columns=["a"])


@pytest.mark.parametrize("config", [{"separator": ""}, {"separator": '"'}, {"encoding": "zip"}, {"lists": {"a": "x"}}])
def test_senseless_settings_are_refused(config):
    with pytest.raises(ValidationError):
        TextConfig(**config)
