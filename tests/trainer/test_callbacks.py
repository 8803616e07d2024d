import pytest

from jagline.configs import UserError
from jagline.trainer import Callback, train
from jagline.trainer.runs.folder import RunFolder

from support import click_rows
from support.serving import train_small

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


@pytest.mark.slow
def test_mlflow_gets_settings_curves_and_results_across_a_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    mlflow = pytest.importorskip("mlflow")
    uri = f"sqlite:///{tmp_path / 'mlflow.db'}"
    keys = [f"train.callbacks=[{{name: mlflow, tracking_uri: '{uri}', experiment: ads}}]", "data.valid_ratio=0.3"]
    for epochs in (1, 2):
        metrics = train_small(
            tmp_path / "run",
            *keys,
            f"train.epochs={epochs}",
            "train.metrics=ndcg@5",
            "data.group=user_id",
            label="clicked",
        )
    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("ads").experiment_id])
    assert (run.info.status, run.info.run_name, run.data.params["model.name"]) == ("FINISHED", "run", "mlp")
    assert run.data.metrics["final/valid/ndcg_at_5"] == metrics["valid"]["ndcg@5"]
    history = RunFolder(tmp_path / "run").latest().progress.history
    curve = [(point.step, point.value) for point in client.get_metric_history(run.info.run_id, "valid/auc")]
    assert curve == [(point["step"], point["valid"]["auc"]) for point in history if "valid" in point] != []
    assert {file.path for file in client.list_artifacts(run.info.run_id)} == {"config.yaml", "metrics.json"}
    with pytest.raises(UserError, match=r"'experimnt'\. Its options are: tracking_uri, experiment"):
        train_small(tmp_path / "other", "train.callbacks=[{name: mlflow, experimnt: ads}]")
