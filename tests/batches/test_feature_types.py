"""The feature-type seam: a type from outside the package works wherever the built-in ones do."""

import copy

import numpy as np
import pyarrow as pa
import pytest

from jagline.batches import FieldSpec
from jagline.batches.features.encoder import Encoder
from jagline.batches.schema.explain import summary
from jagline.batches.schema.fit import fit
from jagline.batches.sources.opening import open_source
from jagline.configs import load_config
from jagline.configs.common.errors import UserError
from jagline.trainer import export, train
from jagline.trainer.serving import Predictor

from support import click_rows
from support.own_feature import TextLength
from support.serving import run_scores

FEATURES = {"title": {"type": "support.own_feature:TextLength", "options": {"longest": 9}}}


def titles(rows, seed):
    """Only a title's length says anything about the label."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(3, 13, rows)
    texts = ["".join(rng.choice(list("abcdefghij"), length)) for length in lengths]
    return pa.table({"title": texts, "clicked": np.isin(lengths, (4, 7, 8))}), lengths


def test_an_own_type_is_fitted_described_and_encoded():
    rows, lengths = titles(200, 0)
    config = load_config({"data": {"label": "clicked", "valid_ratio": 0}, "features": FEATURES})
    fitted = fit(open_source(rows), config)
    assert "Text, by its length: title" in summary(fitted)
    encoder = Encoder(fitted.config, fitted.statistics)
    assert encoder.layout.tables["title:length"].rows == 10
    block = encoder.encode({"title": rows["title"].combine_chunks()})
    assert block.columns["one_hot"][:, 0].tolist() == np.minimum(lengths, 9).tolist()
    np.testing.assert_allclose(block.columns["dense"][:, 0], lengths / lengths.mean(), rtol=1e-6)


def test_a_row_that_the_table_lacks_is_refused(monkeypatch):
    rows, _ = titles(200, 0)
    fitted = fit(open_source(rows), load_config({"data": {"label": "clicked"}, "features": FEATURES}))
    monkeypatch.setattr(TextLength, "fields", lambda self, _: [FieldSpec.with_own_table(self.column, "length", 9)])
    with pytest.raises(ValueError, match="'title:length' has 9 rows"):
        Encoder(fitted.config, fitted.statistics).encode({"title": rows["title"].combine_chunks()})


def test_an_own_type_trains_exports_and_serves(tmp_path):
    settings = {"epochs": 3, "batch_size": 32, "tensorboard": False, "optimizer": {"lr": 0.02}}
    config = {"features": FEATURES, "train": settings, "model": {"name": "mlp", "hidden": [16]}}
    train(config, out=tmp_path / "run", data=titles(600, 0)[0], label="clicked")
    export(tmp_path / "run", tmp_path / "bundle")
    fresh, _ = titles(100, 1)
    scores = Predictor.load(tmp_path / "bundle", allow_custom_head=True).predict(fresh.select(["title"]).to_pylist())
    np.testing.assert_allclose(scores, run_scores(tmp_path / "run", fresh)[:, 0], atol=1e-5)
    clicked = fresh["clicked"].to_numpy()
    assert scores[clicked].min() > scores[~clicked].max()


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"price": {"type": "numbr"}}, "features.price.type: there is no feature type 'numbr'. Did you mean 'number'"),
        ({"tags": FEATURES["title"]}, "its type cannot be support.own_feature:TextLength. Use id or vector"),
        ({"city": {**FEATURES["title"], "buckets": 3}}, "features.city.buckets does not apply"),
    ],
)
def test_a_type_that_does_not_fit_is_refused(features, message):
    with pytest.raises(UserError, match=message):
        fit(open_source(click_rows(60)), load_config({"data": {"label": "clicked"}, "features": features}))


def test_fitting_leaves_its_arguments_alone():
    config = load_config({"data": {"label": "clicked"}, "features": {"price": {"buckets": 4}}})
    known = fit(open_source(click_rows(60)), config).statistics
    config_before = copy.deepcopy(config)
    known_before = known.to_bytes()
    grown = fit(open_source(click_rows(600, seed=1)), config, known).statistics
    assert config == config_before and known.to_bytes() == known_before
    assert grown.vocabularies["user_id"].rows > known.vocabularies["user_id"].rows
    assert np.array_equal(grown.arrays["edges"]["price"], known.arrays["edges"]["price"])
