"""Prints how far rank 0's memory rises while large tables are saved and published. Run as `-m support.peaks`."""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from jagline.configs.run import TrainConfig
from jagline.configs.tables import TableSpec
from jagline.embeddings.checkpoint.shard import Shard
from jagline.embeddings.checkpoint.state import StoredTables, write_state
from jagline.embeddings.dynamic.store import DynamicStore
from jagline.trainer.bundles.bundle import MODEL, Bundle, BundleWriter
from jagline.trainer.bundles.gathering import LocalRows, count_rows, gather_blocks
from jagline.trainer.bundles.writing import write_table
from jagline.trainer.runs.sealed_folder import appearing
from jagline.trainer.runtime.distributed import join
from jagline.trainer.runtime.failures import leave

ROWS, WIDTH = 1 << 18, 128  # 134 MB


def rise(work):
    """In MB, from the kernel's own high-water mark."""

    def status(key):
        return int(Path("/proc/self/status").read_text().split(key)[1].split()[0]) / 1000

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS:")
    work()
    return status("VmHWM:") - before


def check_blocks_of_mixed_shards(world):
    """Scattered keys, of which rank 0 holds some whole, and ranks 1 and 2 each half the columns of the rest."""
    rng = np.random.default_rng(0)
    keys = np.sort(rng.integers(-(2**63), 2**63, 500))
    table = torch.from_numpy(rng.random((500, 8), np.float32))
    rows = np.flatnonzero((rng.random(500) < 0.3) == world.is_rank_zero)
    first, last = [(0, 8), (0, 4), (4, 8)][world.rank]
    parts = [LocalRows(table[:, first:last], first, keys[rows], rows)]
    assert count_rows(world, parts) == 500
    with mock.patch("jagline.trainer.bundles.gathering.BLOCK_BYTES", 50 * 8 * 4):
        blocks = list(gather_blocks(world, parts, 8))
    if world.is_rank_zero:
        found_keys, found_rows = map(np.concatenate, zip(*blocks, strict=True))
        assert np.array_equal(found_keys, keys) and np.array_equal(found_rows, table.numpy())
        assert max(len(some) for some, _ in blocks) <= 50


def main(folder):
    world = join(TrainConfig(device="cpu"))
    rises = {}
    check_blocks_of_mixed_shards(world)
    table = torch.arange(ROWS, dtype=torch.float32)[:, None].repeat(1, WIDTH if world.rank < 2 else 0)
    ours = table if world.rank == 1 else table.new_zeros(0, WIDTH)
    rises["gather"] = rise(lambda: world.gather(ours))

    def publish():
        parts = [LocalRows(ours, 0, range(ROWS), range(ROWS))] * (world.rank == 1)
        rows = count_rows(world, parts)
        blocks = gather_blocks(world, parts, WIDTH)
        if not world.is_rank_zero:
            assert not list(blocks)
            return
        with appearing(folder / "bundle") as sealing:
            writer = BundleWriter(sealing, kind=MODEL, dtype="fp32")
            write_table(writer, "a", (rows, WIDTH), blocks, keyed=False)
            writer.seal()

    rises["publish"] = rise(publish)
    if world.is_rank_zero:
        assert np.array_equal(Bundle(folder / "bundle").arrays("table-0.safetensors")["weight"], table.numpy())
        store = DynamicStore(TableSpec("a", ROWS, WIDTH, dynamic=True), ROWS, 0, torch.device("cpu"))
        store.load({"ids": torch.arange(ROWS), "recency": torch.ones(ROWS, dtype=torch.int64), "weight": table})
        # Selected rows pass through the same buffer as those of a GPU.
        slots = torch.from_numpy(store.used_since(0)[1]).split(ROWS // 32)
        pieces = [Shard("a", 0, 0, store.live_tensors(), some) for some in slots]
        rises["checkpoint"] = rise(lambda: write_state(folder / "state", pieces, {}))
        assert torch.equal(StoredTables([folder / "state"]).weights("a")[0], table)
        print(json.dumps(rises))
    world.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[2]))
    leave(0)
