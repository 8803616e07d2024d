"""The encoders against plain Python, one value at a time."""

import math
import random
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest

from jagline.batches.encode import collate, distinct, times
from jagline.batches.encode.arrays import BadValueError, seconds
from jagline.batches.encode.block import Ragged
from jagline.batches.encode.ids import hashed_rows
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.encode.statistics import Statistics
from jagline.batches.encode.vocabulary import Vocabulary
from jagline.batches.features.encoder import Encoder
from jagline.batches.keys.hashing import mix, unmix
from jagline.batches.schema.fit import fit
from jagline.batches.sources.opening import open_source
from jagline.configs import load_config

from support import click_rows

MASK = 2**64 - 1


def plain_mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def plain_key(data):
    try:
        if str(number := int(data)).encode() == data and -(2**63) <= number < 2**64:
            return number & MASK
    except ValueError:
        pass
    words = [int.from_bytes(data[start : start + 8], "little") for start in range(0, len(data), 8)]
    return plain_mix(
        sum(plain_mix(word + 0x9E3779B97F4A7C15 * place & MASK) for place, word in enumerate(words, 1)) + len(data)
        & MASK
    )


def keys(values, kind=None):
    found, present = canonical_keys(pa.array(values, kind))
    return [key if present is None or present[place] else None for place, key in enumerate(found.tolist())]


def encoder(**sections):
    return Encoder(load_config(sections), Statistics())


def test_hash_version_1_vectors():
    assert plain_mix(0x9E3779B97F4A7C15) == 0xE220A8397B1DCDAF  # SplitMix64's first output
    assert keys(["a", "jagline hashes text", "007"]) == [0xEEF08ED19C32945E, 0x428443FC2CD02DDE, 0xC0182834F7818691]
    assert keys([0.5]) == [0x7AA7078A1DB4A8B1]
    assert hashed_rows(np.array([0, 1, MASK], np.uint64), 1000).tolist() == [883, 566, 893]


def test_text_keys_equal_a_plain_loop():
    rng = random.Random(0)
    texts = [rng.randbytes(rng.randint(1, 40)) for _ in range(300)]
    texts += [bytes(rng.choices(b"-0123456789", k=rng.randint(1, 22))) for _ in range(2000)]
    texts += [
        str(edge + step).encode() for edge in (0, 2**63, -(2**63), 2**64, 10**19, 2 * 10**19) for step in (-1, 0, 1)
    ]
    texts += [b"-0", b"+7", b" 7", b"1_0", b"a\0", b"a"]
    assert keys(texts) == list(map(plain_key, texts))
    assert canonical_keys(pa.array(texts)[5:9])[0].tolist() == list(map(plain_key, texts[5:9]))


def test_one_id_however_it_is_stored():
    for kind in (pa.int8(), pa.uint16(), pa.int64(), pa.uint64(), pa.float32(), pa.float64()):
        assert keys([3, None, 0], kind) == [3, None, 0]
    assert (
        keys(["3", "", None, "é"]) == keys([b"3", b"", None, "é".encode()]) == [3, None, None, plain_key("é".encode())]
    )
    assert keys([float("nan"), -2.0, -0.0]) == [None, *keys([-2, 0])]
    assert keys([2**63 - 1, None, 2**53 + 1]) == [2**63 - 1, None, 2**53 + 1]
    assert keys([MASK, None], pa.uint64()) == [MASK, None]
    assert keys([True, False, None]) == [1, 0, None]


def test_mix_is_a_bijection():
    values = np.random.default_rng(0).integers(0, MASK, 1000, np.uint64, endpoint=True)
    assert (unmix(mix(values)) == values).all()


@pytest.mark.parametrize("known", [[5, 2, 9], [MASK, 2, 2**40], []])
def test_vocabularies_keep_their_rows_as_they_grow(known):
    vocabulary = Vocabulary(np.array(known, np.uint64))
    asked = [*known, 3, MASK - 1]
    assert vocabulary.lookup(np.array(asked, np.uint64)).tolist() == [*range(1, len(known) + 1), 0, 0]
    grown = vocabulary.grown(np.array(asked[::-1], np.uint64))
    assert grown.lookup(np.array(asked, np.uint64)).tolist() == [
        *range(1, len(known) + 1),
        len(known) + 2,
        len(known) + 1,
    ]


def test_an_identity_id_out_of_range_never_reads_another_row():
    sections = {"features": {"a": {"type": "id"}}, "embedding": {"encoding": "identity", "size": 4}}
    block = encoder(**sections).encode({"a": pa.array([3, 4, -1, None, 0, 2**32 + 1])})
    assert block.columns["one_hot"][:, 0].tolist() == [3, -1, -1, -1, 0, -1]
    assert (block.counts["a"].out_of_range, block.counts["a"].smallest, block.counts["a"].largest) == (3, -1, 2**32 + 1)
    assert encoder(**sections).encode({"a": pa.array([1.0, 1.5])}).columns["one_hot"][:, 0].tolist() == [1, -1]
    sections["embedding"]["out_of_range"] = "fail"
    with pytest.raises(BadValueError, match="Column 'a', row 1: the ID 4 "):
        encoder(**sections).encode({"a": pa.array([3, 4])})


@pytest.mark.parametrize(("pooling", "scale"), [("sum", 1), ("mean", 1 / 2), ("sqrt", 1 / math.sqrt(2))])
def test_list_weights_count_only_the_ids_that_are_present(pooling, scale):
    features = {"a": {"type": "id", "multi": True, "pooling": pooling, "weights": "w"}}
    made = encoder(features=features, embedding={"encoding": "identity", "size": 9})
    block = made.encode({"a": pa.array([[7], [1, None, 2], None])[1:], "w": pa.array([[2.0, 5.0, 3.0], None])})
    (jagged,) = (
        v
        for v in collate.Collator(made.layout, made.layout.collections()).collate(block).values()
        if isinstance(v, collate.Jagged)
    )
    assert (jagged.values.tolist(), jagged.lengths.tolist()) == ([1, 2], [[2, 0]])
    assert jagged.weights.tolist() == pytest.approx([2 * scale, 3 * scale])
    with pytest.raises(BadValueError, match="Column 'w', row 0: the list has 1 entries, but 'a' has 2"):
        made.encode({"a": pa.array([[1, 2]]), "w": pa.array([[1.0]])})


def test_a_hash_stack_takes_one_row_from_each_round():
    made = encoder(features={"a": {"type": "id"}}, embedding={"encoding": "hash", "size": 10, "hash_rounds": 3})
    ids = made.encode({"a": pa.array(["x", None, "y"])}).multi_hot[0].arrays["ids"].reshape(3, 3)
    assert made.layout.tables["a"].rows == 30
    assert (ids // 10).tolist() == [[0, 1, 2], [-1, -1, -1], [0, 1, 2]]


def test_a_bad_value_in_a_list_is_traced_to_its_row():
    made = encoder(features={"v": {"type": "vector", "length": 2}, "n": {"type": "number"}})
    with pytest.raises(BadValueError, match="Column 'v', row 2: the value is infinite"):
        made.encode({"v": pa.array([[1.0, 2.0], [], [math.inf]]), "n": pa.array([1, 2, 3])})
    with pytest.raises(BadValueError, match="Column 'n', row 1: 'ten' is not a number"):
        made.encode({"v": pa.array([[1.0]] * 3), "n": pa.array(["1.5", "ten", "3"])})


def test_time_buckets_around_every_boundary():
    edges = times.BUCKET_BOUNDARIES.tolist()
    gaps = [-5, 0, 10**9, *(edge + step for edge in edges for step in (-1, 0, 1)), *range(200)]
    found = times.time_buckets(np.full(len(gaps), 2 * 10**9), 2 * 10**9 - np.array(gaps))
    assert len(edges) == 63 == times.NUM_TIME_BUCKETS - 1
    assert found.tolist() == [min(sum(edge < gap for edge in edges), 62) + 1 for gap in gaps]


def test_calendar_features_and_time_units():
    moments = np.random.default_rng(0).integers(4 * 10**8, 4 * 10**9, 200)
    dates = [datetime.fromtimestamp(moment, UTC) for moment in moments.tolist()]
    found = times.calendar(moments)
    assert list(zip(*found.values(), strict=True)) == [(d.hour, d.weekday(), d.day - 1, d.month - 1) for d in dates]
    for array in (
        pa.array(moments * 1000),
        pa.array(moments * 10**9),
        pa.array(dates),
        pa.array([d.isoformat() for d in dates]),
    ):
        assert (seconds(array)[0] == moments).all()


@pytest.mark.parametrize("largest", [5_000, 3 * 10**9], ids=["by directory", "by grouping"])
def test_distinct_rows_equal_sets_over_batches_that_reuse_one_finder(largest):
    rng = np.random.default_rng(0)
    sizes = [1, 7, largest, 300, None]
    finder = distinct.DistinctRows(sizes)
    for rows in (9_000, 0, 1, 2_000, 9_000):
        matrices = []
        for tables in ([2, 0, 1], [], [3, 4, 2, 3]):
            ids = np.empty((rows, len(tables)), np.int64)
            for column, table in enumerate(tables):
                ids[:, column] = rng.integers(-1, sizes[table] or 2**62, rows)
            matrices.append((ids, np.array(tables, np.int64)))
        values, counts, places = finder.find(matrices)
        pairs = [
            [(table, value) for row in ids.tolist() for table, value in zip(tables.tolist(), row, strict=True)]
            for ids, tables in matrices
        ]
        expected = sorted({(table, value) for part in pairs for table, value in part if value >= 0 and sizes[table]})
        assert list(zip(np.repeat(range(len(sizes)), counts).tolist(), values.tolist(), strict=True)) == expected
        numbered = {pair: place for place, pair in enumerate(expected, 1)}
        assert [part.ravel().tolist() for part in places] == [[numbered.get(p, 0) for p in part] for part in pairs]


@pytest.mark.parametrize(
    "keys", [[], ["embedding.encoding=hash", "embedding.size=50000000"], ["embedding.tables.item_id.encoding=dynamic"]]
)
def test_places_lead_back_to_the_ids_and_each_id_is_looked_up_once(keys):
    table = click_rows(300)
    fitted = fit(open_source(table), load_config(None, ["data.label=clicked", *keys]))
    made = Encoder(fitted.config, fitted.statistics)
    block = made.encode({name: table[name].combine_chunks() for name in made.columns()}).padded(303)
    arrays = collate.Collator(made.layout, made.layout.collections(sharded=False)).collate(block)
    found = [
        (table, value)
        for jagged in arrays.values()
        if isinstance(jagged, collate.Jagged)
        for table, value in zip(np.repeat(jagged.keys, jagged.lengths[:, 0]), jagged.values, strict=True)
    ]
    assert len(set(found)) == len(found)
    pairs = [(arrays["one_hot_inverse"], block.columns["one_hot"], [field.table for field in made.layout.one_hot])]
    pairs.append((arrays["sequence_0_inverse"], block.sequences[0].arrays["ids"], made.layout.sequences[0].tables))
    for places, ids, tables in pairs:
        expected = [
            [None if value == -1 else (table, value) for table, value in zip(tables, row, strict=True)] for row in ids
        ]
        assert [[[None, *found][place] for place in row] for row in places] == expected
    assert [found[place - 1][1] for place in arrays["multi_hot_inverse"]] == block.multi_hot[0].arrays["ids"].tolist()


@pytest.mark.parametrize("longest", [0, 5, 400])
def test_taking_rows_of_short_and_of_long_lists_equals_slicing(longest):
    rng = np.random.default_rng(longest)
    offsets = np.concatenate([[0], rng.integers(0, longest + 1, 40).cumsum()])
    arrays = {
        "ids": rng.integers(-1, 99, (offsets[-1], 3), np.int32),
        "numbers": np.zeros((offsets[-1], 0), np.float32),
        "time_buckets": rng.integers(0, 64, offsets[-1], np.uint8),
    }
    for rows in (rng.integers(0, 40, 25), np.zeros(0, np.int64)):
        taken = Ragged(offsets, arrays).take(rows)
        assert taken.lengths.tolist() == [offsets[row + 1] - offsets[row] for row in rows]
        for name, array in arrays.items():
            expected = np.concatenate([array[:0], *(array[offsets[row] : offsets[row + 1]] for row in rows)])
            np.testing.assert_array_equal(taken.arrays[name], expected, strict=True)
            assert taken.arrays[name].flags.writeable  # or torch.from_numpy warns
