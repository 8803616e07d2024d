"""The same rows, saved in the many ways that people save them.

`FORMS` maps a name to `write(table, folder) -> location`. Every form keeps the order of the rows of `sample_table`.
Some change the order or the case of the columns, or their types within what the encoders treat as equal.
"""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import zipfile
from decimal import Decimal
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

FORMS = {}


def sample_table(rows=300, seed=0):
    """Rows with a learnable label. They are sorted by `region` and `shard`, so that partitioning keeps their order."""
    rng = np.random.default_rng(seed)

    def pick(values, missing=0.0):
        return [None if rng.random() < missing else values[index] for index in rng.integers(len(values), size=rows)]

    item = rng.integers(1, 30, rows)
    price = rng.integers(-40, 400, rows) / 4
    start = datetime.datetime(2024, 1, 1)
    return pa.table(
        {
            "user": pick([2**53 + 1 + step for step in range(20)], 0.05),
            "item": item,
            "city": pick(["Zürich", "Paris, France", 'The "Hub"', "São Paulo", "a; b", "New York"], 0.1),
            "code": pick(["007", "00123", "1e5", "68fd1e64", "12345678"]),
            "price": pa.array(price, mask=rng.random(rows) < 0.1),
            "visits": pick(list(range(0, 2000, 7)), 0.1),
            "active": pick([True, False], 0.1),
            "seen": pa.array(
                [start + datetime.timedelta(seconds=int(step)) for step in rng.integers(0, 30_000_000, rows)],
                pa.timestamp("us"),
            ),
            "tags": [rng.integers(1, 40, size).tolist() for size in rng.integers(1, 6, rows)],
            "label": (rng.random(rows) < 1 / (1 + np.exp(1 - 2 * (item % 2) - (price - 45) / 30))).astype(np.int64),
            "region": [["east", "north/west"][2 * row // rows] for row in range(rows)],
            "shard": [8 + 6 * row // rows for row in range(rows)],
        }
    )


def read_all(source, chunk_rows=1000):
    """A source's rows as one table."""
    batches = [batch for part in source.row_groups for batch in source.read(part, source.schema.names, chunk_rows)]
    return pa.Table.from_batches(batches, source.schema)


def _form(write):
    FORMS[write.__name__] = write
    return write


def _parquet(table, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)
    return str(path)


def _changed(table, **changes):
    return pa.table({name: changes.get(name, table[name]) for name in table.column_names})


def _cast(table, **types):
    return _changed(table, **{name: table[name].cast(kind) for name, kind in types.items()})


def _decimals(column, kind):
    return pa.array([None if value is None else Decimal(value) for value in column.to_pylist()], kind)


def _thirds(table):
    step = -(-len(table) // 3)
    return [table.slice(start, step) for start in range(0, len(table), step)]


@_form
def parquet(table, folder):
    return _parquet(table, folder / "rows.parquet")


@_form
def small_row_groups(table, folder):
    options = {"compression": "zstd", "data_page_version": "2.0", "write_page_checksum": True}
    return _parquet(table, folder / "rows.parquet", row_group_size=37, **options)


@_form
def spark_folder(table, folder):
    for number, part in zip((2, 10, 11), _thirds(table), strict=True):
        _parquet(
            part, folder / f"part-{number}.snappy.parquet", use_deprecated_int96_timestamps=True, store_schema=False
        )
        (folder / f".part-{number}.snappy.parquet.crc").write_bytes(b"crc\0")
    _parquet(table.slice(0, 0).select([0]), folder / "part-0.snappy.parquet")
    _parquet(table, folder / "_temporary" / "0" / "part-0.parquet")
    for name in ("_SUCCESS", "README.md", "schema.json", "truth.json"):
        (folder / name).write_text("{}")
    return str(folder)


def _partitions(table, folder):
    for keys in table.group_by(["region", "shard"]).aggregate([]).to_pylist():
        rows = table.filter((pc.field("region") == keys["region"]) & (pc.field("shard") == keys["shard"]))
        place = folder / f"region={quote(keys['region'], safe='')}" / f"shard={keys['shard']}"
        place.mkdir(parents=True)
        yield rows.drop_columns(["region", "shard"]), place


@_form
def hive_partitions(table, folder):
    for rows, place in _partitions(table, folder):
        _parquet(rows, place / "000000_0")
    return str(folder)


@_form
def glob_of_partitions(table, folder):
    return hive_partitions(table, folder) + "/**/0*"


@_form
def differing_files(table, folder):
    first, second, third = _thirds(table)
    second = _cast(second, item=pa.int8(), visits=pa.float64(), price=pa.float32(), tags=pa.large_list(pa.int16()))
    third = _cast(third, item=pa.uint32(), city=pa.large_string(), code=pa.binary(), seen=pa.timestamp("ns", "UTC"))
    third = third.cast(pa.schema(field.with_nullable(field.name != "label") for field in third.schema))
    parts = [first, second.select(second.column_names[::-1]), third.rename_columns(_names(third, str.upper))]
    return [_parquet(part, folder / f"{name}.parquet") for name, part in zip("cba", parts, strict=True)]


def _names(table, change):
    return [change(name) for name in table.column_names]


_RETYPED = {
    "dictionaries": lambda table: _changed(
        table, **{name: table[name].dictionary_encode() for name in ("city", "code", "item")}
    ),
    "binary_strings": lambda table: _cast(table, city=pa.binary(), code=pa.large_binary()),
    "large_types": lambda table: _cast(table, city=pa.large_string(), tags=pa.large_list(pa.int64())),
    "view_strings": lambda table: _cast(table, city=pa.string_view(), code=pa.binary_view()),
    "narrow_numbers": lambda table: _cast(
        table, user=pa.uint64(), item=pa.uint8(), price=pa.float16(), label=pa.int8()
    ),
    "integers_as_floats": lambda table: _cast(
        table, item=pa.float32(), visits=pa.float64(), tags=pa.list_(pa.float64()), label=pa.float64()
    ),
    "decimals": lambda table: _changed(
        table,
        user=_decimals(table["user"], pa.decimal128(38, 2)),
        item=_decimals(table["item"], pa.decimal128(38, 0)),
        visits=_decimals(table["visits"], pa.decimal128(9, 2)),
        price=_decimals(table["price"], pa.decimal128(38, 18)),
    ),
    "zoned_times": lambda table: _cast(table, seen=pa.timestamp("ms", "Asia/Tokyo")),
}
for _name, _retype in _RETYPED.items():
    FORMS[_name] = lambda table, folder, retype=_retype: parquet(retype(table), folder)


@_form
def arrow_table(table, folder):
    return pa.concat_tables(_thirds(table))


@_form
def data_frame(table, folder):
    import pandas as pd

    frame = table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get).astype({"city": "category"})
    frame.index = frame.index[::-1]
    return frame


def as_text(table, null="", number=repr, time=str, items="|".join, names=str, header=True, **dialect):
    def cell(value):
        if value is None:
            return null
        if isinstance(value, list):
            return items([str(item) for item in value])
        return time(value) if isinstance(value, datetime.datetime) else number(value) if type(value) is float else value

    out = io.StringIO()
    writer = csv.writer(out, **{"lineterminator": "\n", **dialect})
    writer.writerows([_names(table, names)] * header)
    writer.writerows([cell(value) for value in row.values()] for row in table.to_pylist())
    return out.getvalue()


def _text(name, file="rows.csv", edit=lambda text: text, encoding="utf-8", pack=lambda data: data, **options):
    def write(table, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(pack(edit(as_text(table, **options)).encode(encoding)))
        return str(folder / file)

    FORMS[name] = write


def _zipped(data):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("rows.csv", data)
    return out.getvalue()


_text("csv")
_text("tsv", "rows.tsv", delimiter="\t")
_text("tsv_without_extension", "day_0", delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None)
_text("pipes", delimiter="|", items=",".join)
_text("spaces", "rows.txt", delimiter=" ")
_text("double_colons", "rows.dat", lambda text: text.replace("\t", "::"), delimiter="\t")
_text(
    "european",
    delimiter=";",
    encoding="cp1252",
    number=lambda value: repr(value).replace(".", ","),
    time=lambda value: f"{value:%d.%m.%Y %H:%M:%S}",
    lineterminator="\r\n",
)
_text("quoted_decimal_commas", number=lambda value: f"{value:.2f}".replace(".", ","))
_text("american", number=lambda value: f"${value:,.2f}", time=lambda value: f"{value:%m/%d/%Y %I:%M:%S %p}")
_text("iso_offsets", time=lambda value: f"{value + datetime.timedelta(hours=2):%Y-%m-%dT%H:%M:%S}.000000000+02:00")
_text("gzip", "rows.csv.gz", pack=lambda data: gzip.compress(data[:999]) + gzip.compress(data[999:]))
_text("bzip2", "rows.csv.bz2", pack=bz2.compress)
_text("xz", "rows.csv.xz", pack=lzma.compress)
_text("zstd", "rows.csv.zst", pack=lambda data: pa.compress(data, "zstd", asbytes=True))
_text("zip", "rows.zip", pack=_zipped)
_text("byte_order_mark", encoding="utf-8-sig", lineterminator="\r\n")
_text("utf16", "rows.txt", encoding="utf-16", delimiter="\t", lineterminator="\r\n")
_text("utf16_unmarked", encoding="utf-16-be")
_text("carriage_returns", lineterminator="\r")
_text("all_quoted", quoting=csv.QUOTE_ALL)
_text("backslash_quotes", edit=lambda text: text.replace('""Hub""', r"\"Hub\""))
_text("spaces_after_separators", edit=lambda text: text.replace('","', '", "'), quoting=csv.QUOTE_ALL)
_text("blank_rows", edit=lambda text: "\n" + text.replace("\n", "\n\n  \n,,,,,,,,,,,\n", 5) + "\n\n")
_text("title", edit=lambda text: "Click report, May\nExported,2024-06-01\n\n" + text)
_text("padded_title", edit=lambda text: "Click report,,,,,,,,,,,\n,,,,,,,,,,,\n" + text)
_text("comments", edit=lambda text: '# a "quote\n# more\n' + text + "# the end")
_text("excel_hint", edit=lambda text: "sep=;\n" + text, delimiter=";")
_text("trailing_separators", lineterminator=",\n")
_text("upper_case_header", names=str.upper)
_text("null_words", null="NULL")
_text("hive_nulls", null="\\N", delimiter="\x01")
_text("r_nulls", null="NA")
_text("json_lists", items=lambda items: f"[{', '.join(items)}]")
_text("numpy_lists", items=lambda items: f"[ {'  '.join(items)}]")
_text("postgres_lists", items=lambda items: f"{{{','.join(items)}}}")
_text("semicolon_lists", items=";".join)
_text("spaced_lists", items=" ".join)


@_form
def joined_csv_files(table, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "all.csv").write_text("".join("\ufeff" + as_text(part) for part in _thirds(table)), "utf-8")
    return str(folder / "all.csv")


@_form
def csv_partitions(table, folder):
    for number, (rows, place) in enumerate(_partitions(table, folder)):
        (place / "part-0.csv").write_text(as_text(rows.select(rows.column_names[:: (-1) ** number])), "utf-8")
        (place / "part-1.csv").write_text("")
    return str(folder)


@_form
def json_lines(table, folder):
    folder.mkdir(parents=True, exist_ok=True)
    rows = ({key: value for key, value in row.items() if value is not None} for row in table.to_pylist())
    (folder / "rows.jsonl").write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    return str(folder / "rows.jsonl")
