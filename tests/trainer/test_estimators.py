"""JaglineClassifier and JaglineRegressor, as scikit-learn and its users call them."""

import datetime
import pickle
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

from jagline.configs import UserError
from jagline.trainer import JaglineClassifier, JaglineRegressor, Predictor, evaluate, explain, predict, train

from support import click_rows, finish, start

# Every epoch ends in a checkpoint, so the tests train for as few as will learn their data.
TINY = {"model": "mlp", "epochs": 2, "learning_rate": 0.03, "batch_size": 32, "overrides": {"model.hidden": [16]}}
EXCEPTIONS = {
    "check_sample_weight_equivalence_on_dense_data": (
        "A weight of 2 is not a second row: rows are shuffled into batches, split off for validation, and counted for "
        "vocabularies and quantiles one by one."
    )
}


def numbers(rows=200):
    X = np.random.default_rng(0).normal(size=(rows, 3))
    return X, (X[:, 0] > 0).astype(int)


@pytest.mark.slow
@parametrize_with_checks(
    [JaglineClassifier(**TINY), JaglineRegressor(**TINY)], expected_failed_checks=lambda estimator: EXCEPTIONS
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_scikit_learns_check_of_column_names():
    check_dataframe_column_names_consistency("JaglineClassifier", JaglineClassifier(**TINY))


@pytest.fixture(scope="module")
def clicks():
    rows = click_rows(600).to_pandas().drop(columns="bought")
    rows["clicked"] = rows["clicked"].map({0: "no", 1: "yes"})
    rows["tier"] = pd.Categorical(rows["user_id"] % 3)
    rows["born"] = [datetime.date(1970 + user, 1, 1) for user in rows["user_id"]]
    rows["noise"] = np.random.default_rng(1).normal(size=len(rows))
    return rows.drop(columns="clicked"), rows["clicked"]


@pytest.fixture(scope="module")
def fitted(clicks):
    return JaglineClassifier(**TINY).fit(*clicks)


def test_it_gives_the_model_that_train_gives(clicks, fitted, tmp_path):
    X, y = clicks
    keys = {"model.name": "mlp", "train.epochs": 2, "train.optimizer.lr": 0.03, "train.batch_size": 32}
    metrics = train(None, keys | TINY["overrides"], data=X.assign(clicked=y), label="clicked", out=tmp_path)
    assert fitted.metrics_["valid"] == metrics["valid"] and metrics["valid"]["auc"] > 0.7
    np.testing.assert_allclose(fitted.predict_proba(X)[:, 1], predict(tmp_path, X)["score"], atol=1e-5)


def test_polars_pickles_and_saved_bundles_score_alike(clicks, fitted, tmp_path):
    X, y = clicks
    scores = fitted.predict_proba(X)[:, 1]
    np.testing.assert_array_equal(fitted.predict_proba(pl.from_pandas(X).lazy())[:, 1], scores)
    copy = pickle.loads(pickle.dumps(fitted))
    np.testing.assert_array_equal(copy.predict_proba(X)[:, 1], scores)
    copy.save(tmp_path / "bundle")
    np.testing.assert_array_equal(Predictor.load(tmp_path / "bundle").predict(X), scores)
    assert evaluate(tmp_path / "bundle", X.assign(clicked=y))["auc"] == pytest.approx(roc_auc_score(y, scores))
    with pytest.raises(UserError, match="path"):
        copy.save(tmp_path)


@pytest.mark.slow
def test_explanations_add_up_and_importances_find_the_signal(clicks, fitted):
    rows = clicks[0][10:15]
    explained = fitted.explain(rows)
    assert explained.index.equals(rows.index)
    assert list(explained) == ["score", "base", *("contribution_" + rows.columns)]
    with pytest.raises(UserError, match="An estimator has `explain`"):
        explain(fitted, rows)
    no, yes = fitted.predict_proba(rows).T
    np.testing.assert_allclose(explained.drop(columns="score").sum(axis=1), np.log(yes / no), atol=1e-3)
    assert isinstance(fitted.explain(pl.from_pandas(rows)), pl.DataFrame)
    importances = pd.Series(fitted.feature_importances_, fitted.feature_names_in_)
    assert importances.sum() == pytest.approx(1) and importances["price"] > 2 * importances["noise"]


def test_any_column_names_will_do():
    names = ["label", "Label", "sample_weight", 7, ("a", "b"), "", "twice", "twice", "a.b", "*", "x:float", "<b>\n"]
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(300, len(names))), columns=pd.Index(names, dtype=object))
    y = X.iloc[:, 0] + X.iloc[:, 7]
    model = JaglineRegressor(**TINY | {"epochs": 4}).fit(X, y, sample_weight=np.ones(300))
    assert model.score(X, y) > 0.7 and len(model.predictor_.columns) == len(names)
    assert set(np.argsort(model.feature_importances_)[-2:]) == {0, 7}


@pytest.mark.parametrize(
    "labels", [[False, True], ["a", "A"], ["NA", "", "4.0", "4"], [-5, 10**12, 3], ["2024-01-01", "[1, 2]", " b "]]
)
def test_any_labels_will_do(labels):
    codes = np.arange(200) % len(labels)
    X = pl.DataFrame({"code": [f"c{code}" for code in codes]})
    y = np.array(labels)[codes]
    predicted = JaglineClassifier(**TINY).fit(X, y).predict(X)
    assert predicted.dtype == y.dtype and (predicted == y).all()


def test_ten_rows_and_a_class_of_one_row_fit_with_the_defaults():
    X = [[row * 0.3, "ab"[row % 2]] for row in range(10)]
    model = JaglineClassifier().fit(X, ["x", "y"] * 4 + ["x", "rare"])
    assert list(model.classes_) == ["rare", "x", "y"] and model.predict_proba(X).shape == (10, 3)


def test_weights_decide_between_contradicting_rows_and_eval_set_validates():
    X, y = numbers()
    both = np.vstack([X, X])
    weights = np.repeat([0.0, 5.0], len(X))
    model = JaglineClassifier(**TINY).fit(both, np.concatenate([y, 1 - y]), weights, eval_set=[(X[:50], 1 - y[:50])])
    assert model.score(X, 1 - y) > 0.85
    assert model.metrics_["valid"]["rows"] == 50
    expected = log_loss(1 - y[:50], model.predict_proba(X[:50]))
    assert model.metrics_["valid"]["logloss"] == pytest.approx(expected, abs=1e-4)


def test_mistakes_are_named():
    X, y = numbers()
    model = JaglineClassifier(**TINY)
    with pytest.raises(UserError, match="eval_set has the label 2"):
        model.fit(X, y, eval_set=(X, y + 1))
    with pytest.raises(UserError, match="missing labels"):
        model.fit(X, ["a", "b", None, "a"] * 50)
    with pytest.raises(UserError, match="no negative weight"):
        model.fit(X, y, sample_weight=X[:, 0])
    with pytest.raises(UserError, match=r"train\.epochs cannot be 0"):
        clone(model).set_params(epochs=0).fit(X, y)
    with pytest.raises(UserError, match="predicts y alone"):
        JaglineClassifier(config={"tasks": {"other": {}}}).fit(X, y)


@pytest.mark.slow
def test_pipelines_are_cross_validated_and_searched():
    X, y = numbers()
    pipeline = make_pipeline(StandardScaler(), JaglineClassifier(**TINY))
    assert cross_val_score(pipeline, X, y, cv=2, scoring="roc_auc").min() > 0.85
    grid = {"jaglineclassifier__learning_rate": np.array([0.0, 0.03])}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(X, y)
    assert search.best_params_ == {"jaglineclassifier__learning_rate": 0.03}


IN_A_NEW_PROCESS = """
import logging, os, random, signal, sys, threading
import joblib, numpy as np, torch
from sklearn.model_selection import cross_val_score
from jagline.trainer import JaglineClassifier, explain
import jagline.trainer.engine  # torchrec's own imports set variables and register loggers

def state():
    log = logging.getLogger("jagline")
    return [
        (log.level, list(log.handlers), log.propagate, list(logging.root.handlers)),
        [signal.getsignal(number) for number in signal.valid_signals()],
        (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        (torch.get_num_threads(), torch.distributed.is_initialized(), threading.active_count()),
        (dict(os.environ), sys.excepthook, sorted(os.listdir())),
    ]

X = np.random.default_rng(0).normal(size=(100, 3))
y = X[:, 0] > 0
model = JaglineClassifier(epochs=1, overrides=["train.threads=2"])
before = state()
model.fit(np.column_stack([X, y]), y).predict(np.column_stack([X, y]))
for expected, found in zip(before, state()):
    assert found == expected, (found, expected)
assert any("x3" in warning for warning in model.warnings_), model.warnings_
alone = cross_val_score(model, X, y, cv=2, scoring="neg_log_loss")
with joblib.parallel_config("threading"):
    np.testing.assert_array_equal(cross_val_score(model, X, y, cv=2, scoring="neg_log_loss", n_jobs=2), alone)
"""


@pytest.mark.slow
def test_a_fit_is_silent_leaves_nothing_behind_and_repeats_on_threads(tmp_path):
    environment = {"TMPDIR": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    result = finish(start([sys.executable, "-c", IN_A_NEW_PROCESS], environment, cwd=tmp_path))
    assert (result.stdout, result.stderr) == ("", "")
