import json
import sys

import pyarrow.parquet as pq
import pytest

from jagline.configs.common.errors import UserError
from jagline.trainer.insight.planning import describe, plan

from support import click_rows, finish, start

GB = 10**9
UNCAPPED = {"C1": 227605432, "C10": 130229467, "C20": 292775614, "C21": 40790948, "C22": 187188510}
FULL_SIZE = [f"embedding.tables.{table}.size={rows}" for table, rows in UNCAPPED.items()]

# The command in a process of its own, which then says how much memory it took. getrusage would count our own too.
MEASURED = """
import atexit, sys
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr))
from jagline.trainer.cli.app import main
main()
"""


def config(*sizes, **embedding):
    tables = {f"t{number}": {"size": size} for number, size in enumerate(sizes)}
    return {
        "data": {"infer": False},
        "features": {name: {"type": "id"} for name in tables},
        "embedding": {"dim": 64, "encoding": "hash", "tables": tables, **embedding},
        "train": {"batch_size": 1024},
    }


def total(result, key):
    return sum(rank[key] for rank in result["ranks"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_full_size_criteo_is_planned_in_little_memory_and_alike_in_every_process():
    options = ["--world-size", 8, "--device", "cuda", "--memory", "80GB", "--json"]
    command = [sys.executable, "-P", "-c", MEASURED, "plan", "criteo_1tb", *FULL_SIZE, *options]
    done = finish(start(command, {"PYTHONHASHSEED": "1"}))
    assert int(done.stderr.split()[-1]) * 1024 < 2 * GB
    result = json.loads(done.stdout)
    assert result == plan("criteo_1tb", FULL_SIZE, world_size=8)
    tables = {table["name"]: table for table in result["tables"]}
    assert len(tables) == 26
    assert (tables["C20"]["sharding"], tables["C20"]["bytes"]) == ("row_wise", 292775614 * (128 + 1) * 4)
    assert {table["kernel"] for table in tables.values()} == {"fused"}
    assert max(rank["device_bytes"] for rank in result["ranks"]) <= 64 * GB
    assert 1 < total(result, "device_bytes") / sum(table["bytes"] for table in tables.values()) < 1.03


def test_the_plan_does_not_depend_on_the_order_in_which_torchrec_lists_options(monkeypatch):
    from torchrec.distributed.planner.enumerators import EmbeddingEnumerator

    given = config(*[2_000_000] * 5, *[10] * 5, dim=256)
    expected = plan(given, world_size=4)
    listed = EmbeddingEnumerator.enumerate
    monkeypatch.setattr(EmbeddingEnumerator, "enumerate", lambda *arguments: listed(*arguments)[::-1])
    assert plan(given, world_size=4) == expected


def test_tables_beyond_the_gpus_live_on_the_host():
    result = plan(config(200_000_000, 1000), world_size=1)
    large, small = result["tables"]
    assert (large["kernel"], small["kernel"]) == ("fused_uvm_caching", "fused")
    assert total(result, "host_bytes") == 200_000_000 * 64 * 4 * 2
    assert 0.1 < total(result, "device_bytes") / large["bytes"] < 0.3
    assert "host memory behind a GPU cache" in describe(result)


def test_what_does_not_fit_is_named_with_a_remedy_that_works():
    given = config(2_000_000_000, 1000)
    with pytest.raises(UserError, match=r"'t0', has 2,000,000,000 rows.*rowwise_adagrad.*use about 18 such GPUs"):
        plan(given, world_size=2, host_memory="64GB")
    assert total(plan(given, world_size=18, host_memory="64GB"), "host_bytes") == 0
    with pytest.raises(UserError, match=r"or hosts of 1,179\.2 GB"):
        plan(given, world_size=8)
    assert total(plan(given, world_size=8, host_memory="1179.2GB"), "host_bytes") == 1024 * GB
    with pytest.raises(UserError, match="sharding=auto in place of table_wise"):
        plan(config(10**9, sharding="table_wise"), world_size=16, host_memory="64GB")
    with pytest.raises(UserError, match="copied to every GPU"):
        plan(config(10**8, sharding="data_parallel"), world_size=8)
    with pytest.raises(UserError, match=r"One machine would hold 51\.2 GB"):
        plan(config(10**8), device="cpu", memory="16GB")


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize(
    ("sharding", "shards"), [("table_wise", 1), ("row_wise", 4), ("column_wise", 4), ("data_parallel", 4)]
)
def test_an_asked_sharding_is_kept(device, sharding, shards):
    result = plan(config(100_000, sharding=sharding), world_size=4, device=device)
    assert (result["tables"][0]["sharding"], len(set(result["tables"][0]["ranks"]))) == (sharding, shards)
    held = 100_000 * 64 * 4 * (4 * 3 if sharding == "data_parallel" else 2)
    assert total(result, "device_bytes" if device == "cuda" else "host_bytes") == pytest.approx(held, rel=0.05)


def test_many_small_tables_are_spread_evenly():
    result = plan(config(*range(1000, 1120)), world_size=8)
    assert [sum(table["ranks"] == [rank] for table in result["tables"]) for rank in range(8)] == [15] * 8


def test_dynamic_tables_are_shown_at_their_capacity():
    result = plan(config(10**9, encoding="dynamic"), world_size=2)
    assert "add 256.0 GB to each rank. That does not fit" in result["notes"][0]


def test_open_sizes_come_from_the_data(tmp_path):
    pq.write_table(click_rows(1000), path := tmp_path / "rows.parquet")
    rows = {table["name"]: table["rows"] for table in plan(None, data=[str(path)], label=["clicked"])["tables"]}
    assert (rows["user_id"], rows["timestamp:hour"]) == (41, 24)
    with pytest.raises(UserError, match=r"embedding\.tables\.a\.size is unset.*--data"):
        plan({"features": {"a": {"type": "id"}}})
    gone = plan(config(10) | {"data": {"train": str(tmp_path / "gone.parquet")}})
    assert gone["notes"][0].startswith("The data was not read")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"memory": "80"}, "--memory"), ({"device": "tpu"}, "--device"), ({"ranks_per_host": 3}, "multiple")],
)
def test_a_wrong_cluster_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        plan("criteo_1tb", world_size=8, **options)
