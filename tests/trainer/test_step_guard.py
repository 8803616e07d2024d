"""With the host running ahead, as it does on a GPU: the same training, and a bad step that reaches nothing."""

import pytest
import torch

from jagline.configs import UserError
from jagline.trainer import Callback, Predictor, train
from jagline.trainer.runs.folder import RunFolder

from support import click_rows, jagline, jobs

KEYS = {"train.batch_size": 50, "train.epochs": 2, "train.tensorboard": False, "model.name": "support.heads:Tiny"}


def run(out, callbacks=(), **keys):
    keys = KEYS | {key.replace("__", "."): value for key, value in keys.items()}
    return train(None, keys, data=click_rows(500).drop_columns("bought"), label="clicked", out=out, callbacks=callbacks)


class Tables(Callback):
    def __init__(self):
        self.by_step = {}

    def after_step(self, state):
        weights = [piece.tensor("weight").flatten() for piece in state.engine.tables.pieces()]
        self.by_step[state.progress.step] = torch.cat(weights)


@pytest.mark.slow
def test_running_ahead_changes_no_bit(tmp_path):
    results = [run(tmp_path / str(n), train__run_ahead=n, checkpoint__every_steps=4) for n in (0, 2)]
    assert results[0]["valid"] == results[1]["valid"] and results[0]["valid"]["auc"] > 0.6
    plain, ahead = (RunFolder(tmp_path / str(n)).latest().progress.history for n in (0, 2))
    assert plain == ahead and len(plain) == 18 + 2


@pytest.mark.parametrize(
    "tables",
    [
        {},
        {"embedding__cpu_update": "fbgemm"},
        {"embedding__encoding": "dynamic"},
        {"embedding__sharding": "data_parallel"},
    ],
)
def test_a_bad_step_that_the_host_has_not_seen_leaves_the_tables_alone(tmp_path, tables):
    spy = Tables()
    with pytest.raises(UserError, match="nan at step 4"):
        run(tmp_path, [spy], model__name="support.heads:Diverging", train__run_ahead=2, **tables)
    assert list(spy.by_step) == [1, 2, 3, 4, 5]
    assert spy.by_step[5].isfinite().all()
    if "embedding__encoding" not in tables:  # a dynamic table still admits new IDs
        assert torch.equal(spy.by_step[5], spy.by_step[3]) and not torch.equal(spy.by_step[3], spy.by_step[2])


@pytest.mark.parametrize("key", ["checkpoint__every_steps", "publish__every_steps"])
def test_a_bad_step_reaches_no_checkpoint_and_no_publication(tmp_path, key):
    keys = {"publish__to": str(tmp_path / "live"), key: 1}
    with pytest.raises(UserError, match="nan at step 4"):
        run(tmp_path / "run", model__name="support.heads:Diverging", train__run_ahead=2, **keys)
    if key.startswith("publish"):
        assert Predictor.load(tmp_path / "live", allow_custom_head=True).step == 3
    else:
        assert RunFolder(tmp_path / "run").latest().progress.step == 3


def test_late_votes_stop_all_ranks_even_with_a_save_at_every_step(tmp_path):
    config = jobs.write_job(tmp_path, checkpoint={"every_steps": 1}, train={"run_ahead": 2})
    jagline("train", config, "--out", tmp_path / "run", "--nproc", 2, env={"SPY_ACTION": "SIGTERM@3:1"}, expect=143)
    assert 3 < RunFolder(tmp_path / "run").latest().progress.step < 10
