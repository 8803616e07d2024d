"""Free text: its tokens, how it is recognised, and a model that reads it."""

import re
import shutil
import unicodedata
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from jagline.batches.encode.tokens import tokens
from jagline.batches.features import sentences
from jagline.batches.schema.fit import fit
from jagline.batches.sources.opening import open_source
from jagline.configs import UserError, load_config
from jagline.trainer import Predictor, export, train

from support.sentences import VECTORS, write_encoder
from support.serving import run_scores

RANDOM = np.random.default_rng(0)
FILLERS = ["".join(RANDOM.choice(list("bcdfghaeiou"), 6)) for _ in range(60)]


def phrases(rows, words):
    return [" ".join(RANDOM.choice(FILLERS, words)) for _ in range(rows)]


def naive_tokens(text):
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text or "").lower())
    ngrams = [("ngram", f" {word} "[start : start + 4]) for word in words for start in range(len(word) - 1)]
    pairs = [("pair", pair) for word in words for pair in re.findall("(?=([\u2e80-\uffff]{2}))", word)]
    return [*(("word", word) for word in words), *ngrams, *pairs]


def test_texts_share_the_tokens_that_a_naive_split_finds():
    texts = [
        "Red kettle, 1.5 L",
        None,
        "RED-kettles",
        "",
        "a",
        "caf\u00e9 x",
        "cafe\u0301!",
        "電気ケトル 赤",
        "ケトル",
        "?",
    ]
    found = tokens(pa.array(["cut off", *texts])[1:], 100)
    ours = [Counter(found.keys[found.owners == number].tolist()) for number in range(len(texts))]
    naive = [Counter(naive_tokens(text)) for text in texts]
    assert [[(a & b).total() for a in ours] for b in ours] == [[(a & b).total() for a in naive] for b in naive]
    assert tokens(pa.array(["kettle red"]), 6).keys.tolist() == tokens(pa.array(["Kettle"]), 100).keys.tolist()
    assert not len(tokens(pa.nulls(0), 9).keys) and not len(tokens(pa.nulls(2), 9).keys)


def test_the_keys_that_stored_models_rest_on_stay():
    assert tokens(pa.array(["Tea ケトル"]), 100).keys.tolist() == [
        664365675659571392,
        5672700249414378440,
        14391338613031022374,
        3861663890950846815,
        5051173194867224910,
        15585512523855930155,
        13290781077676254051,
        10058533364600893945,
    ]


@pytest.mark.parametrize("as_csv", [False, True])
def test_prose_is_told_from_ids_and_categories(as_csv, tmp_path):
    rows = 600
    columns = {
        "blurb": [f"{phrase}, new" for phrase in phrases(rows, 4)],
        "product": RANDOM.choice(phrases(150, 4), rows),
        "title": [f"{word}{other}" for word, other in RANDOM.choice(FILLERS, (rows, 2))],
        "chinese": ["".join(map(chr, RANDOM.integers(0x4E00, 0x4F00, 9))) for _ in range(rows)],
        "job": RANDOM.choice(phrases(12, 4), rows),
        "city": RANDOM.choice(phrases(150, 2), rows),
        "postal": [f"AB{n % 150} {n % 3}CD" for n in range(rows)],
        "token": [f"{RANDOM.integers(2**60):x}-x" for _ in range(rows)],
        "kept": RANDOM.choice(phrases(150, 4), rows),
    }
    data = pa.table(columns | {"label": RANDOM.random(rows) < 0.5})
    if as_csv:
        pyarrow.csv.write_csv(data, data := tmp_path / "rows.csv")
    config = {"data": {"label": "label", "valid_ratio": 0}, "embedding": {"tables": {"kept": {"dim": 4}}}}
    fitted = fit(open_source(data), load_config(config))
    types = {name: (feature.type, feature.as_id) for name, feature in fitted.config.features.items()}
    texts = dict.fromkeys(["blurb", "title", "chinese"], ("text", False)) | {"product": ("text", True)}
    assert types == texts | dict.fromkeys(["job", "city", "postal", "kept"], ("id", None))
    assert fitted.dropped == {"token": "unique per row"}


def reviews(rows, good, bad):
    labels = RANDOM.random(rows) < 0.5
    words = np.where(labels, RANDOM.choice(good, rows), RANDOM.choice(bad, rows))
    texts = [f"{phrase} {word}" for phrase, word in zip(phrases(rows, 3), words, strict=True)]
    return pa.table({"review": texts, "label": labels})


@pytest.mark.parametrize("encoded", [False, True])
def test_a_model_reads_words_that_it_never_met_and_its_bundle_stands_alone(encoded, tmp_path, monkeypatch):
    keys = [
        "model.name=mlp",
        "model.hidden=[8]",
        "train.epochs=4",
        "train.optimizer.lr=0.02",
        "train.tensorboard=false",
    ]
    unseen = reviews(200, ["KETTLES!", "teapots"], ["tents", "Kayaks"])
    if encoded:
        keys += [f"features.review.encoder={write_encoder(tmp_path / 'encoder')}", "features.review.token_rows=0"]
        unseen = reviews(200, ["boiler"], ["canoe"])
    data = reviews(600, ["kettle", "teapot"], ["tent", "kayak"])
    assert train(None, keys, data=data, test=unseen, label="label", out=tmp_path / "run")["test"]["auc"] > 0.95
    shutil.rmtree(tmp_path / "encoder", ignore_errors=True)
    monkeypatch.setattr(sentences, "_encoders", {})
    export(tmp_path / "run", tmp_path / "bundle")
    rows = [*unseen.to_pylist()[:5], {"review": None}, {"review": 12}, {"review": " "}]
    scores = Predictor.load(tmp_path / "bundle").predict(rows)
    assert scores[:5] == pytest.approx(run_scores(tmp_path / "run", unseen[:5])[:, 0], abs=1e-5)
    assert scores[5] == pytest.approx(scores[7]) and np.isfinite(scores).all()


def test_a_vector_is_the_mean_of_its_tokens_whether_it_is_stored_or_not(tmp_path):
    fitted = sentences.fetched(write_encoder(tmp_path / "encoder"), "key")
    texts = pa.array(["kettle tent tent", None, "canoe"], pa.large_string())
    mean = VECTORS[[1, 4, 4]].mean(0)
    found = sentences.vectors(texts, 100, fitted, 3)
    assert found[0] == pytest.approx(mean / np.linalg.norm(mean), abs=1e-3) and not found[1].any()
    assert (
        sentences.vectors(texts, 100, fitted | sentences.stored_vectors(texts[:2], 100, fitted, 3), 3) == found
    ).all()
    with pytest.raises(UserError, match="key must be minilm, or a folder"):
        sentences.fetched("MiniLM", "key")
    (tmp_path / "encoder" / "model.onnx").write_text("no graph")
    with pytest.raises(UserError, match="cannot be run"):
        sentences.encoder_of(sentences.fetched(str(tmp_path / "encoder"), "key"))


@pytest.mark.slow
def test_minilm_knows_what_words_mean():
    try:
        fitted = sentences.fetched("minilm", "key")
    except UserError as error:
        pytest.skip(str(error))
    texts = pa.array(["a sofa for three", "large couch", "brake fluid", "word " * 1000], pa.large_string())
    sofa, couch, fluid, _ = sentences.vectors(texts, 5000, fitted, 384)
    assert sofa @ couch > 0.5 > sofa @ fluid + 0.2
