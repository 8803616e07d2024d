"""The PERSIA API on two real ranks, and its example. Run as a script, this file is the job."""

import json
import sys
from functools import partial
from itertools import zip_longest
from pathlib import Path

import pytest

from support import TESTS, finish, start

STREAMED = range(2, 11)  # batch sizes


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_adult_example(tmp_path, ranks):
    script = TESTS.parent / "examples" / "persia_adult" / "train.py"
    # On two ranks the script and its helper's children start afresh, as they do for users.
    result = json.loads(
        finish(start([sys.executable, script, "--out", tmp_path, "--nproc", ranks], forked=ranks == 1)).stdout
    )
    assert result["rows"] == 16281 and result["test_auc"] >= 0.893 and result["largest_score_gap"] == 0


def test_two_ranks(tmp_path):
    from test_persia import CONFIG, eval_ctx, held_rows, service

    (tmp_path / "slots.yml").write_text(json.dumps(CONFIG))
    done = finish(start([sys.executable, __file__, tmp_path, "job"], forked=True))
    assert "Traceback" not in done.stderr and ":jagline:" not in done.stderr  # the root logger gained no handler
    with service(), eval_ctx() as ctx:  # two ranks' checkpoint, on one
        ctx.load_embedding(tmp_path / "last")
        assert sorted(map(list, held_rows(ctx).items()), key=str) == sorted(
            ([tuple(key), row] for key, row in json.loads((tmp_path / "rows.json").read_text())), key=str
        )


def test_a_failed_rank_ends_the_job_while_the_other_waits_elsewhere(tmp_path):
    (tmp_path / "slots.yml").write_text(json.dumps({"slots_config": {"user": {"dim": 3}}}))
    done = finish(start([sys.executable, __file__, tmp_path, "failing_job"], forked=True), expect=1)
    assert "ZeroDivisionError" in done.stderr and "ended with exit code 1" in done.stderr


def failing_job(folder):
    import test_persia as t
    import torch.distributed as dist

    with t.train_ctx(model=t.Linear(3)) as ctx:
        if ctx.rank_id == 1:
            raise ZeroDivisionError
        dist.barrier()


def produce():
    import numpy as np

    from jagline.trainer.persia.ctx import DataCtx
    from jagline.trainer.persia.embedding.data import IDTypeFeatureWithSingleID, Label, PersiaBatch

    with DataCtx() as ctx:
        for size in STREAMED:
            ids = IDTypeFeatureWithSingleID("user", np.full(size, size, np.uint64))
            ctx.send_data(PersiaBatch([ids], labels=[Label(np.ones(size, np.float32))]))


def job(folder):
    import test_persia as t
    import torch
    import torch.distributed as dist

    from jagline.trainer.persia.distributed import BaguaDistributedOption, DDPOption
    from jagline.trainer.persia.env import get_rank

    rank = get_rank()

    def gathered(value):
        values = [None, None]
        dist.all_gather_object(values, value)
        return values

    def all_rows(ctx):
        dist.barrier()
        first, second = gathered(t.held_rows(ctx))
        assert first and second and not first.keys() & second.keys()
        return first | second

    def fresh(ctx, name):
        ctx.clear_embeddings()
        t.admit_all(ctx)
        return t.Reference(all_rows(ctx), name)

    def evaluate(model, reference, seeds):
        with t.eval_ctx(model=model) as ctx:
            for seed, batch in zip(seeds, t.DataLoader(t.Listed(map(t.batch_of, seeds))), strict=True):
                torch.testing.assert_close(ctx.forward(batch)[0], reference.model([], reference.embeddings(seed)))

    def train(ctx, reference, *seeds):
        for batch in t.DataLoader(t.Listed(map(t.batch_of, seeds[rank]))):
            t.step(ctx, batch)
        for pair in zip_longest(*seeds):
            reference.step([seed for seed in pair if seed is not None], 2)

    # Different counts and sizes of batches, down to none, under every optimizer.
    option = DDPOption("file", sync_file=folder / "meeting")
    for name, optimizer in t.OPTIMIZERS.items():
        with t.train_ctx(optimizer, distributed_option=option) as ctx:
            reference = fresh(ctx, name)
            for seeds in ((range(4), range(4, 6)), ((), range(6, 8)), ([8], [9])):
                train(ctx, reference, *seeds)
            reference.check(all_rows(ctx), ctx.model.module)

    with t.train_ctx() as ctx:
        reference = fresh(ctx, "adagrad")
        # Rank 0 alone evaluates and dumps, while rank 1 waits at the script's own barrier, or is at its next step.
        for number, batch in enumerate(t.DataLoader(t.Listed(map(t.batch_of, range(rank, 6, 2))))):
            t.step(ctx, batch)
            reference.step([2 * number, 2 * number + 1], 2)
            if rank == 0:
                evaluate(ctx.model, reference, range(20, 23))
                ctx.dump_checkpoint(folder / "alone", with_jit_model=True)
                with pytest.raises(t.UserError, match="Cannot write"):
                    ctx.dump_embedding(folder / "alone" / "dense.pt")
            if number == 0:
                dist.barrier()
        evaluate(ctx.model, reference, range(30, 31 + 4 * rank))
        assert sum(ctx.get_embedding_size()) == len(reference.rows)
        # One rank's NaN skips the step on both.
        t.step(ctx, t.batch_of(1), float("nan") if rank else 1.0)
        assert ctx.skipped_steps == 1
        reference.check(all_rows(ctx), ctx.model.module)
        t.step(ctx, t.batch_of(1))
        ctx.load_checkpoint(folder / "alone")
        reference.check(all_rows(ctx), ctx.model.module)
        # The same calls from both ranks, one of them far behind.
        if rank == 1:
            dist.barrier()
        ctx.dump_embedding(folder / "both")
        ctx.clear_embeddings()
        if rank == 0:
            dist.barrier()
        ctx.load_embedding(folder / "both")
        reference.check(all_rows(ctx), ctx.model.module)
        # A loop of the script's own: leaving the context waits for the other rank's steps.
        for seed in range(3 * rank):
            t.step(ctx, t.batch_of(seed))
    for seed in range(3):
        reference.step([seed], 2)
    reference.check(all_rows(ctx), ctx.model.module)

    for algorithm in ("gradient_allreduce", "bytegrad", "qadam", "decentralized", "async"):
        with t.train_ctx(distributed_option=BaguaDistributedOption(algorithm)) as ctx:
            reference = fresh(ctx, "adagrad")
            for seed in (0, 2):
                t.step(ctx, t.batch_of(seed + rank))
                reference.step([seed, seed + 1], 2)
            weights = ctx.model.module.layer.weight
            assert torch.equal(*gathered(weights.detach())) == (algorithm != "async")
        assert torch.equal(*gathered(weights.detach()))
        gap = (weights - reference.model.layer.weight).abs().max()
        assert 1e-6 < gap < 1e-3 if algorithm in ("bytegrad", "qadam") else gap < 1e-6, (algorithm, gap)

    # A rank's mistake raises on the other, and does not leave it waiting.
    with pytest.raises(t.UserError, match="on every rank"), t.train_ctx() as ctx:
        if rank == 0:
            ctx.load_checkpoint(folder / "alone")
        t.step(ctx, t.batch_of(1))
    with (
        pytest.raises(ZeroDivisionError if rank else RuntimeError, match=r"zero|Rank 1 has failed"),
        t.train_ctx() as ctx,
    ):
        t.step(ctx, t.batch_of(1 // (1 - rank)))

    # An odd number of streamed batches, each trained once.
    model = t.Linear(3)
    model.layer = torch.nn.Sequential(torch.nn.BatchNorm1d(3), model.layer)
    with t.train_ctx(model=model) as ctx:
        sizes = []
        for batch in t.DataLoader(t.StreamingDataset(2)):
            t.step(ctx, batch)
            sizes.append(len(batch.contents.labels[0].values))
    first, second = gathered(sizes)
    assert first and second and sorted(first + second) == list(STREAMED)
    torch.testing.assert_close(*gathered(model.state_dict()), rtol=0, atol=0)

    # Rank 1's script ends here, and its rows are still there for rank 0.
    rows = all_rows(ctx)
    if rank == 0:
        ctx.dump_checkpoint(folder / "last")
        (folder / "rows.json").write_text(json.dumps(list(rows.items())))


def launch(folder, job):
    from jagline.trainer.persia.helper import ensure_persia_service

    with ensure_persia_service(
        produce, partial(job, folder), embedding_config_path=folder / "slots.yml", nproc_per_node=2
    ):
        pass


if __name__ == "__main__":
    launch(Path(sys.argv[1]), globals()[sys.argv[2]])
