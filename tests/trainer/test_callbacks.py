import pytest

from jagline.configs import UserError
from jagline.trainer import Callback, train

from support import click_rows

CALLS = []


class Recorder(Callback):
    def before_training(self, state):
        CALLS.append(("start", state.progress.step))

    def after_step(self, state):
        CALLS.append(("step", state.progress.step))

    def after_validation(self, state, metrics, best):
        CALLS.append(("validation", metrics["rows"]))

    def after_save(self, state, checkpoint):
        CALLS.append(("save", checkpoint.name))

    def after_training(self, state, metrics):
        CALLS.append(("end", metrics["train"]["steps"]))

    def close(self):
        CALLS.append(("close", None))


def run(out, *keys, **options):
    keys = ["train.batch_size=90", "train.epochs=1", "train.tensorboard=false", "checkpoint.every_steps=2", *keys]
    return train(None, keys, data=click_rows(300), label="clicked", out=out, **options)


@pytest.mark.parametrize("named", [False, True])
def test_a_callback_hears_of_everything_in_order(tmp_path, named):
    CALLS.clear()
    if named:
        run(tmp_path, f"train.callbacks={__name__}:Recorder")
    else:
        run(tmp_path, callbacks=[Recorder()])
    assert [
        *[("start", 0), ("step", 1), ("step", 2), ("save", "000001-step-2"), ("step", 3)],
        *[("validation", 30), ("save", "000002-step-3"), ("end", 3), ("close", None)],
    ] == CALLS
    assert (tmp_path / "checkpoints" / "000002-step-3").is_dir()


def test_a_class_that_is_no_callback_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"train\.callbacks: 'pathlib:Path' must be a subclass"):
        run(tmp_path, "train.callbacks=pathlib:Path")
