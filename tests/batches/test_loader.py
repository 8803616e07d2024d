"""The data plan, the deal and the loader: every row once, whatever the files and the world size."""

import random
import time
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.batches.encode.statistics import Statistics
from jagline.batches.features.encoder import Encoder
from jagline.batches.loading.loader import assignment_for, load_steps
from jagline.batches.loading.prefetch import Prefetcher, mapped
from jagline.batches.loading.windows import WindowReader
from jagline.batches.planning import assignment
from jagline.batches.planning.plan import DataPlan, permutation
from jagline.batches.planning.splits import Selection, split
from jagline.batches.schema.fit import fit
from jagline.batches.sources.opening import open_source
from jagline.configs import UserError, load_config

ENCODER = Encoder(load_config({"features": {"n": {"type": "number"}}}), Statistics())


def write(folder, sizes, group_rows):
    folder.mkdir(exist_ok=True)
    for place, size in enumerate(sizes):
        numbers = np.arange(size) + sum(sizes[:place])
        table = pa.table(
            {"n": numbers, "user": numbers * 7 % 50, "time": 10**9 + numbers * 37 % 1000, "unused": numbers}
        )
        pq.write_table(table, folder / f"{place}.parquet", row_group_size=group_rows)
    return open_source(folder)


def steps_of(plan, deal, rank, epoch=0, reader=None):
    steps = load_steps(reader or WindowReader(plan, ENCODER, False, True), epoch, deal, rank)
    return [(step.block.columns["dense"][: step.rows, 0].astype(int).tolist(), len(step.block)) for step in steps]


def rows_of(selection, window=64):
    plan = DataPlan(selection, window)
    return [row for rows, _ in steps_of(plan, assignment.Assignment([(0, plan.rows)], 100, 1), 0) for row in rows]


@pytest.mark.parametrize("seed", range(25))
def test_every_row_comes_once_through_changes_of_world_size(seed, tmp_path):
    rng = random.Random(seed)
    source = write(tmp_path, [rng.choice([0, 1, 37, 200]) for _ in range(4)] + [9], rng.choice([7, 64, 1000]))
    plan = DataPlan(Selection.everything(source), rng.choice([16, 100, 5000]), rng.random() < 0.7, seed)
    batch = rng.choice([2, 13, 50])
    done = []
    seen = []
    steps_done = 0
    while remaining := assignment.complement(done, plan.rows):
        world = rng.randint(1, 4)
        deal = assignment_for(plan, remaining, batch, world, steps_done)
        ranks = [steps_of(plan, deal, rank) for rank in range(world)]
        trained = rng.randint((deal.steps + 1) // 2, deal.steps)
        for step in range(trained):
            assert sum(len(rank[step][0]) for rank in ranks) == deal.global_rows(step)
            assert len({rank[step][1] for rank in ranks}) == 1, "ranks must be padded alike"
            seen += [row for rank in ranks for row in rank[step][0]]
            done += [interval for rank in range(world) for interval in deal.intervals(step, rank)]
        steps_done += trained
        again = assignment_for(plan, assignment.complement(done, plan.rows), batch, world, steps_done)
        assert [steps_of(plan, again, rank) for rank in range(world)] == [rank[trained:] for rank in ranks]
    assert sorted(seen) == list(range(source.rows))


def test_the_shuffle_follows_seed_and_epoch_and_mixes_files(tmp_path):
    source = write(tmp_path, [500] * 4, 500)

    def order(seed, epoch):
        plan = DataPlan(Selection.everything(source), 256, True, seed)
        return [row for rows, _ in steps_of(plan, assignment_for(plan, [(0, 2000)], 50, 1), 0, epoch) for row in rows]

    assert order(1, 0) == order(1, 0) and order(1, 0) != order(1, 1) and order(1, 0) != order(2, 0)
    assert {row // 500 for row in order(1, 0)[:50]} == {0, 1, 2, 3}
    assert permutation(8, 1, 2).tolist() == [4, 2, 3, 5, 6, 1, 7, 0], "stored positions rest on this order"


def test_a_large_row_group_feeds_every_rank_and_is_decoded_once_and_in_chunks(tmp_path, monkeypatch):
    source = write(tmp_path, [4000], 4000)
    chunks = []
    opened = Counter()
    read = source.read_fast

    def spy(row_group, columns, *options):
        opened[tuple(columns)] += 1
        for chunk in read(row_group, columns, *options):
            chunks.append(chunk.num_rows)
            yield chunk

    monkeypatch.setattr(source, "read_fast", spy)
    plan = DataPlan(Selection.everything(source), 256, True)
    deal = assignment_for(plan, [(0, 4000)], 100, 3)
    assert all(sum(len(rows) for rows, _ in steps_of(plan, deal, rank)) > 1300 for rank in range(3))
    assert opened == {("n",): 3} and max(chunks) <= 32


def test_the_cache_is_bounded_and_refuses_changed_files(tmp_path, monkeypatch):
    source = write(tmp_path, [1000], 100)
    plan = DataPlan(Selection.everything(source), 800, True)
    read = source.read_fast
    reads = []
    monkeypatch.setattr(source, "read_fast", lambda *arguments: reads.append(1) or read(*arguments))
    deal = assignment_for(plan, [(0, 1000)], 100, 1)
    for budget, later_reads in ((0, 10), (10_000, 5), (10**6, 0)):
        reader = WindowReader(plan, ENCODER, False, True, budget)
        steps_of(plan, deal, 0, 0, reader)
        reads.clear()
        cached = steps_of(plan, deal, 0, 1, reader)
        assert len(reads) == later_reads and cached == steps_of(plan, deal, 0, 1)
    write(tmp_path, [1001], 100)
    with pytest.raises(UserError, match="changed"):
        steps_of(plan, deal, 0, 2, reader)


def test_splits(tmp_path):
    def halves(source, **data):
        train, valid = map(rows_of, split(source, load_config({"data": {"valid_ratio": 0.2, **data}}).data))
        assert not set(train) & set(valid)
        return np.array(train), np.array(valid)

    source = write(tmp_path / "a", [700, 300], 100)
    other = write(tmp_path / "b", [1, 999], 333)
    train, valid = halves(source, split="random")
    assert (len(train), len(valid)) == (800, 200) and len(set(valid % 5)) == 5
    assert (valid == halves(other, split="random")[1]).all(), "the split must not depend on how rows were saved"
    train, valid = halves(source, split="time", time="time")
    assert len(valid) == 200 and (train * 37 % 1000).max() < (valid * 37 % 1000).min()
    train, valid = halves(source, split="user", group="user")
    assert len(train) + len(valid) == 1000 and len(valid) and not set(train * 7 % 50) & set(valid * 7 % 50)
    train, valid = halves(source, split="tail", train_ratio=0.5)
    assert (train.tolist(), valid.tolist()) == (list(range(400)), list(range(800, 1000)))


def test_prefetch_runs_ahead_by_its_limit_and_passes_errors_on():
    made = []

    def items():
        for number in range(10):
            made.append(number)
            yield number
        raise KeyError("late")

    queue = Prefetcher(items(), limit=30, weigh=lambda _: 10)
    while len(made) < 3:
        time.sleep(0.01)
    time.sleep(0.05)
    assert made == [0, 1, 2]
    assert [next(queue) for _ in range(10)] == list(range(10))
    with pytest.raises(KeyError, match="late"):
        next(queue)
    queue.close()


@pytest.mark.parametrize("encoding", ["vocabulary", "hash", "dynamic"])
def test_dictionaries_threads_and_kernels_change_no_batch(tmp_path, monkeypatch, encoding):
    rng = np.random.default_rng(0)
    spellings = np.array([None, "", "7", "007", *(f"é{number}" for number in range(400))], object)
    few, many = (pa.array(spellings[rng.integers(0, size, 3000)], pa.string()) for size in (8, 404))
    table = pa.table({"few": few, "many": many, "category": few.dictionary_encode(), "y": rng.integers(0, 2, 3000)})
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=500)
    source = open_source(tmp_path / "rows.parquet")
    keys = ["data.label=y", "data.group=few", f"embedding.encoding={encoding}", "embedding.min_count=9"]
    fitted = fit(source, load_config(None, keys))
    encoder = Encoder(fitted.config, fitted.statistics)
    plan = DataPlan(split(source, fitted.config.data)[0], 800, True)

    def steps(workers, training):
        reader = WindowReader(plan, encoder, True, training, 0, workers)
        loaded = load_steps(reader, 0, assignment_for(plan, [(0, plan.rows)], 128, 1), 0, count_tokens=True)
        return [
            ({name: array.tolist() for name, array in step.block.columns.items()}, step.spans, step.counts)
            for step in mapped(lambda step: step, loaded, workers)
        ]

    def kinds():
        batch = next(
            source.read_fast(source.row_groups[0], ["few", "many", "category"], 100, table.column_names, False)
        )
        return [pa.types.is_dictionary(kind) for kind in batch.schema.types]

    with monkeypatch.context() as plain:
        plain.setattr("jagline.batches.loading.windows.dictionary_columns", lambda config: set())
        expected = {training: steps(1, training) for training in (True, False)}
    for kernels, workers, training in [("numpy", 1, True), ("numba", 6, True), ("numpy", 3, False)]:
        monkeypatch.setenv("JAGLINE_KERNELS", kernels)
        assert steps(workers, training) == expected[training]
    assert kinds() == [True, False, True]


def test_mapping_on_threads_keeps_the_order_of_results_and_errors():
    def items():
        yield from range(9)
        raise KeyError("late")

    results = mapped(lambda number: time.sleep(0.002 * (number % 3)) or number, items(), 4)
    assert [next(results) for _ in range(9)] == list(range(9))
    with pytest.raises(KeyError, match="late"):
        next(results)
