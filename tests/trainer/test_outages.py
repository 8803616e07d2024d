"""A full disk, or an MLflow store that does not answer, costs neither the run nor a long wait."""

import errno
import os
import resource
import shutil
import socket
import threading
from types import SimpleNamespace

import pytest

from jagline.configs import UserError
from jagline.trainer import Callback, train, tune
from jagline.trainer.runs import checkpoint

from support import click_rows

ROWS = click_rows(300).select(["user_id", "item_id", "price", "clicked"])
QUICK = {"train.batch_size": 90, "train.epochs": 1, "train.tensorboard": False}


def run(out, keys, **options):
    return train(None, QUICK | keys, data=ROWS, label="clicked", out=out, **options)


def logging_to(uri):
    return {"train.callbacks": [{"name": "mlflow", "tracking_uri": uri}]}


@pytest.fixture
def mlflow(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return pytest.importorskip("mlflow")


def test_a_run_outlives_its_tensorboard_file(tmp_path, monkeypatch):
    from tensorboard.summary.writer.record_writer import RecordWriter

    def full(writer, record):
        raise OSError(errno.ENOSPC, "No space left on device")

    class FillsTheDisk(Callback):
        def after_step(self, state):
            monkeypatch.setattr(RecordWriter, "write", full)

    assert run(tmp_path, {"train.tensorboard": True}, callbacks=[FillsTheDisk()])["train"]["steps"] == 3


def test_a_disk_with_room_for_only_the_kept_checkpoints_is_enough(tmp_path, monkeypatch):
    def stored():
        return len(list(tmp_path.glob("checkpoints/*[0-9]")))

    def write_if_room(*arguments):
        if stored() >= 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_state(*arguments)

    write_state = checkpoint.write_state
    monkeypatch.setattr(checkpoint, "write_state", write_if_room)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=10**9 * (stored() < 2)))
    metrics = run(tmp_path, {"checkpoint.every_steps": 1, "checkpoint.keep": 2, "data.valid_ratio": 0})
    assert metrics["train"]["steps"] == 4 and stored() == 2


def test_a_run_that_could_never_be_saved_is_refused_before_it_trains(tmp_path, monkeypatch):
    class NoStep(Callback):
        def after_step(self, state):
            pytest.fail("it trained")

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=100))
    with pytest.raises(UserError, match=r"No space left on device\. Each takes"):
        run(tmp_path, {}, callbacks=[NoStep()])
    monkeypatch.undo()
    assert run(tmp_path, {})["train"]["steps"] == 3


@pytest.mark.slow
def test_a_full_disk_stops_a_search_and_uses_up_no_trial(tmp_path):
    def states(trials):
        result = tune(None, QUICK, data=ROWS, label="clicked", trials=trials, out=tmp_path / "search")
        return [trial["state"] for trial in result["trials"]]

    states(1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))  # the kernel refuses writes as on a full disk
    try:
        with pytest.raises(UserError, match="Cannot save a checkpoint"):
            states(3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert states(3) == ["complete"] * 3


def test_jobs_wait_only_once_for_an_mlflow_server_that_never_answers(tmp_path, mlflow, monkeypatch):
    from jagline.trainer.training import mlflow_callback

    monkeypatch.setattr(mlflow_callback, "_PATIENCE_SECONDS", 0.2)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # so that the thread is done once the socket closes
    with socket.create_server(("127.0.0.1", 0)) as silent:
        keys = logging_to(f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert run(tmp_path / "first", keys)["train"]["steps"] == 3
        monkeypatch.setattr(mlflow_callback, "_PATIENCE_SECONDS", 10**5)  # a second wait would never end
        assert run(tmp_path / "second", keys)["train"]["steps"] == 3


def test_a_closed_port_costs_no_run_but_a_wrong_uri_is_refused(tmp_path, mlflow, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert run(tmp_path / "a", logging_to(f"http://127.0.0.1:{closed.getsockname()[1]}"))["train"]["steps"] == 3
    with pytest.raises(UserError, match="cannot log to MLflow"):
        run(tmp_path / "b", logging_to("nonsense://store"))


@pytest.mark.slow
def test_mlflow_gets_all_that_it_missed_once_it_is_back(tmp_path, mlflow, monkeypatch):
    from jagline.trainer.training import mlflow_callback

    uri = f"sqlite:///{tmp_path / 'mlflow.db'}"
    log_batch = mlflow.MlflowClient.log_batch
    down = threading.Event()
    refused = threading.Event()

    def unless_down(*arguments, **options):
        if down.is_set():
            refused.set()
            raise ConnectionError("the planted outage")
        return log_batch(*arguments, **options)

    class Outage(Callback):
        def before_training(self, state):
            down.set()

        def after_last_step(self, state):
            assert refused.wait(60)
            down.clear()

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", unless_down)
    monkeypatch.setattr(mlflow_callback, "_SEND_SECONDS", 0)
    run(tmp_path / "run", logging_to(uri), callbacks=[Outage()])
    client = mlflow.MlflowClient(uri)
    (logged,) = client.search_runs([client.get_experiment_by_name("jagline").experiment_id])
    assert logged.info.status == "FINISHED"
    assert sorted(point.step for point in client.get_metric_history(logged.info.run_id, "train/loss")) == [1, 2, 3]
