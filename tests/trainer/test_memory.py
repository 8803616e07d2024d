"""Jobs that follow each other in one process, as those of `tune` and the search do."""

import gc
import weakref

import pytest
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen as Kernel

from jagline.trainer import train, tune

from support import click_rows

QUICK = {"train.tensorboard": False, "train.max_steps": 2}


@pytest.fixture
def alive_at_each_start(monkeypatch):
    """For each FBGEMM module that is built, how many earlier ones are still alive. The collector runs only if asked."""
    built = weakref.WeakSet()
    alive = []
    build = Kernel.__init__

    def counting(kernel, *arguments, **options):
        alive.append(len(built))
        build(kernel, *arguments, **options)
        built.add(kernel)

    monkeypatch.setattr(Kernel, "__init__", counting)
    gc.disable()
    yield alive
    gc.enable()


@pytest.mark.parametrize(("job", "keys", "options"), [(train, {"train.search": True}, {}), (tune, {}, {"trials": 3})])
def test_a_trial_frees_its_tables_before_the_next_allocates(tmp_path, alive_at_each_start, job, keys, options):
    rows = click_rows(300).select(["user_id", "item_id", "clicked"])
    job(None, QUICK | keys, data=rows, label="clicked", out=tmp_path / "run", **options)
    assert len(alive_at_each_start) >= 3 and not any(alive_at_each_start)
