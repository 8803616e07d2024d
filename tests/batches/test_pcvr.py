import json
import random
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from jagline.batches import BUCKET_BOUNDARIES, DataclassBatch, FeatureSchema, PCVRParquetDataset, get_pcvr_data
from jagline.batches.schema.fit import fit
from jagline.batches.sources.opening import open_source
from jagline.configs import UserError, load_config
from jagline.trainer import predict, train

from support import TESTS

GOLDEN = TESTS / "fixtures" / "pcvr"
DATA = GOLDEN / "data.parquet"
SCHEMA = GOLDEN / "schema.json"
EXPECTED = json.loads((GOLDEN / "expected.json").read_text())
LENGTHS = EXPECTED["seq_max_lens"]


def padded_rows(batches):
    """The padded batches as plain lists, in the order of `user_id`."""
    padded = [batch.to_padded() for batch in batches]
    assert all(batch.pop("_seq_domains") == ["seq_a", "seq_b"] for batch in padded)
    columns = {
        key: [row for b in padded for row in (b[key] if key == "user_id" else b[key].tolist())] for key in padded[0]
    }
    order = sorted(range(len(columns["user_id"])), key=columns["user_id"].__getitem__)
    return {key: [rows[place] for place in order] for key, rows in columns.items()}


@pytest.mark.parametrize("shuffle", [False, True])
def test_padded_batches_equal_the_official_loader(shuffle, tmp_path):
    dataset = PCVRParquetDataset(DATA, SCHEMA, 7, LENGTHS, shuffle)
    batches = list(dataset)
    assert (dataset.num_rows, len(dataset), len(batches)) == (40, 6, 6)
    assert isinstance(batches[0], DataclassBatch) and batches[0].batch_size == 7
    assert (batches[0].user_id != EXPECTED["padded"]["user_id"][:7]) == shuffle
    assert padded_rows(batches) == EXPECTED["padded"]
    dataset.dump_oob_stats(tmp_path / "stats.json")
    assert json.loads((tmp_path / "stats.json").read_text()) == EXPECTED["out_of_range"]
    kinds = {key: value.dtype for key, value in batches[0].to_padded().items() if isinstance(value, torch.Tensor)}
    assert all(kind == (torch.float32 if "dense" in key else torch.int64) for key, kind in kinds.items())


def naive_row(row, schema):
    def ids(values, vocab, length):
        values = values if isinstance(values, list) else [] if values is None else [values]
        return [value if value and 0 < value < vocab else 0 for value in (values + [0] * length)[:length]]

    def bucket(time):
        gap = max(row["timestamp"] - (time or 0), 0)
        return min(sum(edge < gap for edge in BUCKET_BOUNDARIES), 62) + 1 if time and time > 0 else 0

    padded = {key: row[key] for key in ("timestamp", "user_id")} | {
        "label": int(row["label_type"] == 2),
        "item_dense_feats": [],
    }
    for group in ("user_int", "item_int"):
        padded[f"{group}_feats"] = [
            i for fid, vocab, dim in schema[group] for i in ids(row[f"{group}_feats_{fid}"], vocab, dim)
        ]
    padded["user_dense_feats"] = [
        v or 0 for fid, dim in schema["user_dense"] for v in ((row[f"user_dense_feats_{fid}"] or []) + [0] * dim)[:dim]
    ]
    for name, domain in schema["seq"].items():
        length = LENGTHS[name]
        lists = {fid: row[f"{domain['prefix']}_{fid}"] or [] for fid, _ in domain["features"]}
        times = lists.pop(domain["ts_fid"], [])
        padded[name] = [ids(lists[fid], vocab, length) for fid, vocab in domain["features"] if fid in lists]
        padded[f"{name}_len"] = min(max(map(len, lists.values())), length)
        padded[f"{name}_time_bucket"] = [bucket(time) for time in (times + [0] * length)[:length]]
    return padded


@pytest.mark.parametrize("seed", range(12))
def test_the_reader_equals_a_naive_loop(seed, tmp_path):
    rng = random.Random(seed)
    schema = json.loads(SCHEMA.read_text())
    fields = pq.read_schema(DATA)

    def value(field):
        if rng.random() < 0.2:
            return None
        if pa.types.is_list(field.type):
            return [value(field.with_type(field.type.value_type)) for _ in range(rng.choice([0, 1, 3, 4, 8, 9, 20]))]
        if field.name == "domain_a_seq_39":
            return rng.choice([0, -3, 1_772_000_100, 1_772_000_000 - int(10 ** rng.uniform(0, 8))])
        return rng.randint(-8, 8) / 4 if pa.types.is_floating(field.type) else rng.randint(-2, rng.choice([3, 110]))

    rows = [
        {f.name: value(f) for f in fields} | {"user_id": n, "timestamp": 1_772_000_000}
        for n in range(rng.randint(8, 60))
    ]
    sliced = pa.Table.from_pylist(rows, fields).slice(3, len(rows) - 5)
    pq.write_table(sliced, tmp_path / "rows.parquet", row_group_size=rng.choice([1, 9, 100]))
    expected = [naive_row(row, schema) for row in rows[3:-2]]
    for data in (tmp_path, sliced):
        found = padded_rows(PCVRParquetDataset(data, SCHEMA, rng.choice([1, 5, 64]), LENGTHS, shuffle=seed % 2 == 0))
        assert found == {key: [row[key] for row in expected] for key in found} and found.keys() == expected[0].keys()


def test_the_schemas_that_a_model_is_built_from():
    dataset = PCVRParquetDataset(DATA, SCHEMA)
    schema = dataset.user_int_schema
    assert (schema.entries, schema.total_dim, schema.feature_ids) == ([(1, 0, 1), (2, 1, 1), (15, 2, 4)], 6, [1, 2, 15])
    assert (
        schema.get_offset_length(15) == (2, 4)
        and FeatureSchema.from_dict(json.loads(json.dumps(schema.to_dict()))) == schema
    )
    assert (dataset.user_int_vocab_sizes, dataset.item_dense_schema.total_dim) == ([6, 0, 20, 20, 20, 20], 0)
    assert (dataset.seq_domains, dataset.ts_fids) == (["seq_a", "seq_b"], {"seq_a": 39, "seq_b": None})
    assert (dataset.seq_feature_ids["seq_a"], dataset.sideinfo_fids["seq_a"]) == ([38, 39, 40], [38, 40])
    assert (dataset.seq_vocab_sizes["seq_a"][40], dataset.seq_domain_vocab_sizes["seq_a"]) == (19, [100, 19])


@pytest.fixture
def folder(tmp_path):
    pq.write_table(pq.read_table(DATA), tmp_path / "part.parquet", row_group_size=4)
    shutil.copy(SCHEMA, tmp_path)
    return tmp_path


def test_row_groups_left_out_of_training_do_not_validate(folder):
    training, validation, dataset = get_pcvr_data(folder, SCHEMA, 8, valid_ratio=0.2, train_ratio=0.5)
    users = EXPECTED["padded"]["user_id"]
    assert sorted(user for batch in training for user in batch.user_id) == users[:16] and dataset.num_rows == 16
    assert [user for batch in validation for user in batch.user_id] == users[32:]
    assert [batch.user_id for batch in training] != [batch.user_id for batch in training], "each epoch shuffles anew"


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_give_each_row_once_and_use_no_shared_memory(folder):
    dataset = PCVRParquetDataset(folder, SCHEMA, 6, LENGTHS)
    batches = list(torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=3, timeout=60))
    assert padded_rows(batches) == EXPECTED["padded"]
    assert not any(tensor.is_shared() for b in batches for tensor in (b.label, b.sequences["seq_a"].values()))


def test_inference_data_and_strict_vocabularies(folder):
    pq.write_table(pq.read_table(DATA).drop_columns("label_type"), folder / "part.parquet")
    assert padded_rows(PCVRParquetDataset(folder, SCHEMA, is_training=False))["label"] == [0] * 40
    with pytest.raises(ValueError, match=r"'item_int_feats_5', row 6: the ID 32 is not an integer from 0 to 29"):
        list(PCVRParquetDataset(DATA, SCHEMA, clip_vocab=False))


def test_training_with_no_config_and_the_competitions_output(folder, tmp_path_factory, capsys):
    out = tmp_path_factory.mktemp("out")
    metrics = train(
        None,
        ["train.epochs=1", "sequences.seq_a.max_length=8", "sequences.seq_b.max_length=4"],
        data=folder,
        out=out / "run",
    )
    assert (metrics["train"]["rows"], metrics["valid"]["rows"]) == (36, 4)
    counted = sum(ids["domain_a_seq_40"]["out_of_range"] for ids in metrics["ids"].values())
    assert counted == EXPECTED["out_of_range"]["domain_a_seq_40"]["count"]
    assert "out of range" in capsys.readouterr().err
    unlabelled = pq.read_table(DATA).drop_columns("label_type")
    predict(out / "run", unlabelled, out / "predictions.json")
    scores = predict(out / "run", unlabelled)["score"].to_pylist()
    assert json.loads((out / "predictions.json").read_text()) == {
        "predictions": dict(zip(map(str, EXPECTED["padded"]["user_id"]), scores, strict=True))
    }


def test_oversized_vocabularies_are_hashed_to_the_budget(folder):
    (folder / "schema.json").write_text(SCHEMA.read_text().replace("[38, 100]", "[38, 86335515]"))
    fitted = fit(open_source(folder), load_config({"data": {"train": str(folder)}, "embedding": {"budget": "10MB"}}))
    big, small = (fitted.config.embedding.table(f"domain_a_seq_{fid}") for fid in (38, 40))
    assert (big.encoding, small.encoding, small.size) == ("hash", "identity", 19) and 70_000 < big.size < 10**7 / 128
    assert any("domain_a_seq_38 (86,335,515)" in note for note in fitted.notes)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[5, 30, 1]", "[6, 30, 1]", "names the column 'item_int_feats_6'"),
        ("[5, 30, 1]", "[5, 30]", "item_int.0"),
        ("[5, 30, 1]", '[5, "30", 1]', "item_int.0.1"),
        ("[5, 30, 1]", "[11, 30, 1]", "lists feature 11 twice"),
        ('"seq":', '"sequences":', "at seq"),
        ("}}}", "}", "not valid JSON"),
    ],
)
def test_a_bad_schema_is_named(folder, old, new, message):
    Path(folder, "schema.json").write_text(SCHEMA.read_text().replace(old, new))
    with pytest.raises(UserError, match=rf"schema\.json.*{message}"):
        train(data=folder, out=folder / "run")
    assert not (folder / "run").exists()
