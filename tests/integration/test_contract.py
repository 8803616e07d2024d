"""A row's score depends on that row alone, by whichever road it comes."""

import csv
import datetime
import io
import json
import random
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.batches.stream.reader import StreamReader
from jagline.configs.common.errors import UserError
from jagline.configs.loading import load_config
from jagline.trainer import Predictor, evaluate, export, predict, train
from jagline.trainer.runs.inputs import open_rows
from jagline.trainer.workloads.stored import StoredRun

from support import FIXTURES
from support.forms import read_all
from support.serving import answer_scores, serving

KEYS = ["model.hidden=[8]", "train.epochs=2", "train.tensorboard=false", "embedding.init_range=[-0.5,0.5]"]
KEYS += ["train.optimizer.lr=0.01", "data.valid_ratio=0"]
DAYS = [datetime.datetime(2024, 3, day, day % 24) for day in (1, 2, 4, 11, 13, 28)]
# Each column's values, as a European text file spells them and as a program holds them.
CELLS = {
    "price": [("1.250", 1250.0), ("3,5", 3.5), ("2.400", 2400.0), ("1,125", 1.125), ("7", 7.0), ("-", None)],
    "seen": [(f"{day:%d/%m/%Y %H:%M}", day) for day in DAYS] + [("", None)],
    "hour": [(f"2503{day}{hour:02}", int(f"2503{day}{hour:02}")) for day in (11, 12) for hour in (0, 9, 23)],
    "user_id": [(str(2**53 + step), 2**53 + step) for step in (1, 2, 3)] + [("NULL", None)],
    "kind_id": [("11.0", 11), ("12.0", 12), ("", None)],
    "active": [("True", True), ("False", False), ("", None)],
    "region": [("NA", None), ("EU", "EU"), (" SA", "SA"), ("007", "007"), ("7", "7"), ("a|b", "a|b")]
    + [(f"r {number}", f"r {number}") for number in range(3)],
    "history": [("5^6^7", [5, 6, 7]), ("6", [6]), ("7^5", [7, 5]), ("", None)],
    "genres": [
        ("Film Noir|Drama", ["Film Noir", "Drama"]),
        ("Film Noir", ["Film Noir"]),
        ("War, Peace", ["War, Peace"]),
    ],
}
ODD_ROW = dict.fromkeys(CELLS, "") | {"user_id": "guest", "kind_id": "other", "active": "maybe", "history": "x^5"}
ODD_ROW |= {"price": "3.5", "seen": "03/25/2024", "hour": "2025-03-11T09:00:00"}


def made_rows(count):
    rng = random.Random(0)
    rows = [{name: rng.choice(cells) for name, cells in CELLS.items()} for _ in range(count)]
    return [row | {"y": (str(label := rng.randrange(2)), label)} for row in rows]


def as_csv(rows, separator=";"):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), delimiter=separator)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def spelt(rows, side):
    return [{name: pair[side] for name, pair in row.items()} for row in rows]


def write(path, content, encoding="utf-8"):
    path.write_bytes(content.encode(encoding))
    return path


def scores(model, data, **options):
    return predict(model, data, **options)["score"].to_numpy()


def close(found, expected, message=""):
    np.testing.assert_allclose(np.ravel(found), expected, rtol=0, atol=1e-5, err_msg=message)


ROWS = made_rows(200)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("contract")
    data = write(folder / "train.csv", as_csv(spelt(ROWS, 0)))
    keys = [*KEYS, "data.text.strings=region", f"publish.to={folder / 'live'}"]
    train(None, keys, data=data, label="y", out=folder / "run")
    export(folder / "run", folder / "bundle")
    return folder, scores(folder / "run", data)


def test_training_stores_how_it_read_each_column(model):
    contract = load_config(model[0] / "run" / "config.yaml").data.contract
    found = {name: rule.model_dump(exclude_none=True) for name, rule in contract.columns.items()}
    assert contract.version == 2 and "NA" in contract.nulls
    assert found["price"] == {"type": "float", "use": "number", "decimal": "comma"}
    assert found["seen"] == {"type": "time", "use": "time", "day_first": True}
    assert (found["hour"]["packed"], found["history"]["separator"]) == ("YYMMDDHH", "^")
    for stored in ("bundle", "live"):
        assert Predictor.load(model[0] / stored).encoder.config.data.contract == contract


def test_any_subset_by_any_road_scores_as_in_the_whole_file(model, tmp_path):
    folder, whole = model
    assert len(np.unique(whole.round(4))) > 150
    predictor = Predictor.load(folder / "bundle")
    rng = random.Random(1)
    with serving(folder / "bundle") as (client, _):
        for turn in range(12):
            chosen = rng.sample(range(len(ROWS)), rng.choice([1, 1, 2, 5, 40]))
            rows = [ROWS[number] for number in chosen]
            odd = [ODD_ROW | {"y": ""}] * (turn % 2)
            text = spelt(rows, 0) + odd
            typed = spelt(rows, 1)
            mixed = [{name: rng.choice(pair) for name, pair in row.items()} for row in rows] + odd
            lines = "".join(json.dumps(row, default=str) + "\n" for row in mixed)
            table = pa.Table.from_pylist(text if turn % 4 < 2 else typed)
            pq.write_table(table, tmp_path / "rows.parquet")
            files = {
                "CSV": write(tmp_path / "a.csv", as_csv(text, rng.choice(";,\t")), rng.choice(["utf-8", "utf-16"])),
                "JSON Lines": write(tmp_path / "rows.jsonl", lines),
                "Parquet": tmp_path / "rows.parquet",
            }
            frames = {"Arrow": table, "pandas": pd.DataFrame(mixed, dtype=object), "Polars": pl.from_arrow(table)}
            frames["dicts"] = mixed
            found = {road: scores(folder / "bundle", data) for road, data in (files | frames).items()}
            found |= {f"{road} to a Predictor": predictor.predict(data) for road, data in frames.items()}
            body = json.dumps({"rows": mixed}, default=str)
            found["HTTP"] = answer_scores(client.post("/predict", content=body)).ravel()
            road = [*files, *frames][turn % 7]
            found[f"{road} to the run"] = scores(folder / "run", (files | frames)[road])
            for road, values in found.items():
                assert len(values) in (len(rows), len(rows) + len(odd))
                close(values[: len(rows)], whole[chosen], f"{road}, turn {turn}")


def test_a_file_that_is_plainly_spelt_another_way_is_refused_until_a_key_says_so(model, tmp_path):
    folder, whole = model
    rows = spelt(ROWS, 1)
    for row in rows:
        row |= {"seen": row["seen"] and f"{row['seen']:%m/%d/%Y %I:%M %p}", "genres": ";".join(row["genres"])}
        row |= {"history": " ".join(map(str, row["history"] or []))}
    rows += [rows[0] | {"seen": "03/29/2024", "price": 0.25, "genres": "a;b"}, rows[0] | {"genres": "b;c"}]
    data = write(tmp_path / "us.csv", as_csv(rows, ","))
    keys = []
    for key in ("data.text.decimal=point", "data.text.day_first=false", "data.text.lists={genres: ';'}"):
        with pytest.raises(UserError, match=key.partition("={")[0]):
            predict(folder / "run", data, overrides=keys)
        keys.append(key)
    close(scores(folder / "run", data, overrides=keys)[:-2], whole)


@pytest.mark.parametrize(
    ("row", "others", "key"),
    [
        ("1,250;2024-03-01;a", ["0,5;2024-03-01;a"], "decimal"),
        ("1.250;2024-03-01;a", ["0,5;2024-03-01;a"], "decimal"),
        ("1;01/02/2024;a", ["1;25/02/2024;a"], "day_first"),
    ],
)
def test_other_rows_never_settle_a_spelling_that_training_did_not_meet(tmp_path, row, others, key):
    rules = {"n": {"type": "integer", "use": "number"}, "day": {"type": "time", "use": "time"}}
    config = load_config({"data": {"contract": {"version": 2, "columns": rules}}})
    with pytest.raises(UserError, match=f"data.text.{key}"):
        read_all(open_rows(write(tmp_path / "a.csv", "\n".join(["n;day;k", row, *others])), config))


def test_an_odd_quote_changes_no_other_row(tmp_path):
    def words(text, **stored):
        contract = {"version": 2, "separator": "\t", "columns": {"word": {"type": "text"}}, **stored}
        source = open_rows(write(tmp_path / "a.tsv", "n\tword\n" + text), load_config({"data": {"contract": contract}}))
        return read_all(source)["word"].to_pylist()

    assert words('1\t"a"\n') == ["a"] and words('1\ta\n2\t"open\n') == ["a", '"open']
    with pytest.raises(UserError, match="not closed"):
        words('1\t"a"\n2\t"open\n')
    assert words('1\t"a"\n', quoting="none") == words('1\t"a"\n2\t"open\n', quoting="none")[:1] == ['"a"']


def test_classes_that_spell_one_number_stay_distinct(tmp_path):
    names = ["07", "4.1", "4.10", "7", "8"]
    table = pa.table({"shop": [*"abcde"] * 60, "y": names * 60})
    train(None, [*KEYS, "tasks.y.type=multiclass", "train.epochs=8"], data=table, label="y", out=tmp_path / "run")
    assert predict(tmp_path / "run", table[:5])["prediction"].to_pylist() == names
    later = write(tmp_path / "a.csv", "shop,y\nb,4.1\nc,4.10\ne,8.0\n")
    assert evaluate(tmp_path / "run", later)["accuracy"] == 1


@pytest.mark.parametrize(("cells", "classes"), [(["4.1", "4.10", "5"], None), (["4", "4.0", "4.5"], [4, 4.5])])
def test_classes_in_a_text_file(tmp_path, cells, classes):
    data = write(tmp_path / "a.csv", "shop,y\n" + "".join(f"{'abc'[n % 3]},{cells[n % 3]}\n" for n in range(60)))
    train(None, [*KEYS, "tasks.y.type=multiclass"], data=data, label="y", out=tmp_path / "run")
    assert load_config(tmp_path / "run" / "config.yaml").tasks["y"].classes == (classes or cells)


def test_named_columns_bind_no_label_on_a_later_file(tmp_path):
    data = write(tmp_path / "a.tsv", "".join(f"{n % 2}\t{n % 7}\t{'ab'[n % 2]}\n" for n in range(60)))
    train(None, [*KEYS, "data.text.columns=[y, count, site]"], data=data, label="y", out=tmp_path / "run")
    close(scores(tmp_path / "run", write(tmp_path / "b.tsv", "0\ta\n1\tb\n")), scores(tmp_path / "run", data)[:2])


def test_evaluation_warm_starts_and_kept_columns(model, tmp_path):
    folder, whole = model
    chosen = [n for n, row in enumerate(ROWS) if row["price"][0] == "1.250" and row["seen"][1] in DAYS[:4]]
    few = write(tmp_path / "few.csv", as_csv(spelt([ROWS[n] for n in chosen], 0), ","))
    labels = np.array([ROWS[n]["y"][1] for n in chosen])
    logloss = -np.log(np.where(labels, whole[chosen], 1 - whole[chosen])).mean()
    assert evaluate(folder / "run", few)["logloss"] == pytest.approx(logloss, abs=1e-5)
    still = [f"train.warm_start={folder / 'run'}", "train.optimizer.lr=0", "embedding.optimizer.lr=0"]
    metrics = train(
        None, [*still, "train.epochs=1", "train.tensorboard=false"], data=few, valid=few, out=tmp_path / "w"
    )
    assert metrics["valid"]["logloss"] == pytest.approx(logloss, abs=1e-5)
    for stored in ("run", "bundle"):
        kept = predict(folder / stored, few, keep=["hour", "user_id"]).drop_columns("score").to_pylist()
        assert kept == [{name: ROWS[n][name][1] for name in ("hour", "user_id")} for n in chosen]


def test_a_stream_is_read_by_the_contract(model):
    encoder = StoredRun(model[0] / "run", ()).encoder
    reader = StreamReader(SimpleNamespace())
    reader.start(encoder, [])
    blocks = [reader.endpoint.validate(pa.RecordBatch.from_pylist(spelt(ROWS, side)), b"") for side in (0, 1)]
    np.testing.assert_equal(blocks[0].columns, blocks[1].columns)
    np.testing.assert_equal(blocks[0].sequences[0].arrays, blocks[1].sequences[0].arrays)


def test_keys_that_describe_the_training_file_do_not_bind_a_later_one(tmp_path):
    rows = [{"city": ["Győr", "a/b"][n % 2], "n": n % 5, "y": n % 2} for n in range(60)]
    data = write(tmp_path / "a.csv", "Report\n" + as_csv(rows, "/"), "cp1250")
    keys = ["data.text={separator: /, encoding: cp1250, skip_lines: 1}"]
    train(None, KEYS + keys, data=data, label="y", out=tmp_path / "run")
    later = write(tmp_path / "b.csv", as_csv(rows[:4], ","))
    close(scores(tmp_path / "run", later), scores(tmp_path / "run", data)[:4])


def test_a_value_that_cannot_be_read_is_located(model, tmp_path):
    rows = spelt(ROWS[:3], 0)
    for column, cell, words in [
        ("price", "cheap", "not a number"),
        ("hour", "25139999", "YYMMDDHH"),
        ("seen", "45306", "count of days"),
    ]:
        bad = write(tmp_path / "bad.csv", as_csv([*rows, rows[0] | {column: cell}]))
        with pytest.raises(UserError, match=rf"bad.csv, column '{column}', row 4: .*{words}"):
            predict(model[0] / "bundle", bad)


def test_words_that_were_ids_in_a_table_stay_ids_in_text(tmp_path):
    table = pa.table({"country": ["NA", "DE", None, "DE "] * 30, "shop": ["a", "b", "c"] * 40, "y": [1, 0, 0, 1] * 30})
    train(None, KEYS, data=table, label="y", out=tmp_path / "run")
    whole = scores(tmp_path / "run", table)
    assert len(np.unique(whole[::3][:4])) == 4
    text = as_csv(table.to_pylist()[:12], ",").replace("\n,", "\nNULL,")
    close(scores(tmp_path / "run", write(tmp_path / "rows.csv", text)), whole[:12])


def test_a_file_without_a_header_or_a_label(tmp_path):
    rows = [
        [n % 2, n % 7 or "", ["68fd1e64", "80e26c9b", "12345678"][n % 3], "uv"[n % 2] * (n % 5 > 0)] for n in range(99)
    ]
    lines = ["\t".join(map(str, row)) + "\n" for row in rows]
    train(None, KEYS, data=write(tmp_path / "day_0", "".join(lines)), label="column_1", out=tmp_path / "run")
    export(tmp_path / "run", tmp_path / "bundle")
    whole = scores(tmp_path / "bundle", tmp_path / "day_0")
    for start, stop in [(0, 99), (3, 4), (2, 3), (3, 9)]:
        for edit in (
            str,
            lambda line: line[2:],
            lambda line: line.rstrip() + "\n",
            lambda line: line.replace("\t", ","),
        ):
            later = write(tmp_path / "later", "".join(map(edit, lines[start:stop])))
            close(scores(tmp_path / "bundle", later), whole[start:stop], later.read_text())
    with pytest.raises(UserError, match="may lack its label, or else its last cell"):
        predict(tmp_path / "bundle", write(tmp_path / "later", "1\t5\t12345678\n"))
    with pytest.raises(UserError, match="trained on 4, or 3 without the label"):
        predict(tmp_path / "bundle", write(tmp_path / "later", "1,2\n3,4\n"))


def test_keys_that_training_rows_left_out_may_be_absent(tmp_path):
    rows = [{"shop": "ab"[n % 2], "y": n % 2, f"tag_{n % 5}": n % 3, "price": n / 7} for n in range(100)]
    for row in rows[::4]:
        del row["price"]
    lines = [json.dumps(row) + "\n" for row in rows]
    train(None, KEYS, data=write(tmp_path / "a.jsonl", "".join(lines)), label="y", out=tmp_path / "run")
    export(tmp_path / "run", tmp_path / "bundle")
    whole = scores(tmp_path / "run", tmp_path / "a.jsonl")
    predictor = Predictor.load(tmp_path / "bundle")
    close(scores(tmp_path / "run", write(tmp_path / "b.jsonl", lines[0])), whole[:1])
    for data in (rows[:1], pd.DataFrame(rows[:1])):
        close(predictor.predict(data), whole[:1])
    for row, name in [({"tag_0": 1}, "shop"), (rows[0] | {"prices": 3}, "price")]:
        with pytest.raises(UserError, match=f"No row has the column '{name}'"):
            predictor.predict([row])


def test_rows_may_bring_side_columns_for_a_new_key(tmp_path):
    write(tmp_path / "items.csv", "item_id;brand;size\n" + "".join(f"{n};{'xy'[n % 2]};{n},5\n" for n in range(8)))
    table = pa.table({"item_id": [n % 8 for n in range(160)], "shop": ["a", "b", "c", "d", "e"] * 32, "y": [0, 1] * 80})
    join = f"data.joins=[{{path: {tmp_path / 'items.csv'}, key: item_id}}]"
    train(None, [*KEYS, join, "data.ignore=item_id"], data=table, label="y", out=tmp_path / "run")
    export(tmp_path / "run", tmp_path / "bundle")
    known = scores(tmp_path / "run", table[:2])
    # The first key is new, and the second keeps the table's values.
    rows = [
        {"item_id": 99, "shop": "a", "brand": "x", "size": "0,5"},
        {"item_id": 1, "shop": "b", "brand": "x", "size": 9},
    ]
    for model in ("run", "bundle"):
        close(scores(tmp_path / model, write(tmp_path / "new.csv", as_csv(rows))), known)
    with serving(tmp_path / "bundle") as (client, _):
        close(answer_scores(client.post("/predict", json={"rows": rows})), known)
        candidate = {key: value for key, value in rows[0].items() if key != "shop"}
        close(
            client.post("/rank", json={"context": {"shop": "a"}, "candidates": [candidate]}).json()["scores"], known[:1]
        )
        bare = answer_scores(client.post("/predict", json={"rows": [{"item_id": 99, "shop": "a"}]}))
        assert abs(bare[0, 0] - known[0]) > 1e-3


@pytest.mark.parametrize("version", [1, 2])
def test_the_stored_contracts(tmp_path, version):
    folder = FIXTURES / f"contract_format_{version}"
    expected = json.loads((folder / "scores.json").read_text())
    for model in ("run", "bundle"):
        for number, line in enumerate((folder / "rows.csv").read_text().splitlines()[1:4]):
            header = (folder / "rows.csv").read_text().partition("\n")[0]
            close(scores(folder / model, write(tmp_path / "one.csv", f"{header}\n{line}\n")), expected[number])
        close(scores(folder / model, folder / "rows.csv"), expected)
    with pytest.raises(UserError, match="newer jagline"):
        load_config({"data": {"contract": {"version": 3}}})
