"""The same rows give the same scores however they were saved."""

import numpy as np
import pytest

from jagline.trainer import predict, train

from support.forms import FORMS, sample_table

CLEAN = sample_table()
KEYS = ["model.hidden=[8]", "train.epochs=1", "train.batch_size=64", "train.tensorboard=false"]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    out = tmp_path_factory.mktemp("clean") / "run"
    metrics = train(None, KEYS, data=CLEAN, test=CLEAN, label="label", out=out)
    assert metrics["test"]["auc"] > 0.7  # so that a column which is misread shows in the figures
    return out, metrics, predict(out, CLEAN)["score"].to_numpy()


@pytest.mark.parametrize("form", FORMS)
def test_a_form_trains_and_scores_like_the_clean_table(clean, form, tmp_path):
    run, metrics, scores = clean
    location = FORMS[form](CLEAN, tmp_path / "data")
    found = predict(run, location)["score"].to_numpy()
    empty_records = [0, 2, 4, 6, 8] * (form == "blank_rows")  # they have no label to train on, but each has a score
    # Those move the others within the batch, and a matrix product rounds by place.
    np.testing.assert_allclose(np.delete(found, empty_records), scores, rtol=0, atol=1e-7 * bool(empty_records))
    trained = train(None, KEYS, data=location, test=location, label="label", out=tmp_path / "run")
    assert (trained["valid"], trained["test"]) == (metrics["valid"], metrics["test"])
