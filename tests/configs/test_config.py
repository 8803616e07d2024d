import random

import pydantic
import pytest

from jagline.configs import UserError, load_config
from jagline.configs.loading import RECIPES, dump_config


def load(tmp_path, text, *overrides, encoding="utf-8"):
    (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    return load_config(tmp_path / "c.yaml", overrides)


def test_defaults_then_yaml_then_overrides(tmp_path):
    text = "train: {epochs: 2, seed: 5}\nembedding:\n  optimizer: {lr: 1e-3}\nmodel:\n"
    config = load(
        tmp_path, text, "train.epochs=7", "train.patience=null", "data.ignore=[a, b c]", 'features."a.b".type=id'
    )
    assert (config.train.epochs, config.train.seed, config.train.patience) == (7, 5, None)
    assert (config.embedding.optimizer.lr, config.data.ignore, config.features["a.b"].type) == (
        0.001,
        ["a", "b c"],
        "id",
    )
    assert load(tmp_path, dump_config(config)) == config
    with pytest.raises(pydantic.ValidationError):
        config.train.epochs = 1


def test_names_stay_as_written(tmp_path):
    config = load(
        tmp_path,
        "data: {label: no, ignore: [010, 2020, 1:30, on], shuffle: no}\nfeatures: {null: , 7: {}}",
        "data.weight=*w",
    )
    assert (config.data.label, config.data.ignore, config.data.shuffle) == (
        ["no"],
        ["010", "2020", "1:30", "on"],
        False,
    )
    assert (list(config.features), config.data.weight) == (["null", "7"], "*w")
    odd = load_config({"data": {"ignore": ["1e5", "null", "true", "a: b", "é\n"]}})
    assert load(tmp_path, dump_config(odd)) == odd


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    assert load(tmp_path, "data:\r\n  label: café\r\n", encoding=encoding).data.label == ["café"]


def test_tables_take_the_most_specific_setting():
    tables = {"C1": {"dim": 4}, "C*": {"dim": 8, "optimizer": {"name": "adam"}}}
    embedding = load_config({"embedding": {"dim": 32, "optimizer": {"eps": 0.1}, "tables": tables}}).embedding
    assert [embedding.table(name).dim for name in ("C1", "c2", "other")] == [4, 8, 32]
    assert (embedding.table("C1").optimizer.name, embedding.table("C1").optimizer.eps) == ("adam", 0.1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {epoch: 3}", "unknown key 'train.epoch'. Did you mean 'train.epochs'?"),
        ("batch_size: 3", "Did you mean 'train.batch_size'?"),
        ("features: {a: {tpye: id}}", "Did you mean 'features.a.type'?"),
        ("data: {joins: [{path: a, kye: b, key: c}]}", "Did you mean 'data.joins.0.key'?"),
        ("train: {epochs: 2.5}", "train.epochs cannot be 2.5"),
        ("train: {epochs: true}", "train.epochs cannot be True"),
        ("train: {seed: 010}", "train.seed cannot be '010'"),
        ("embedding: {sharding: rows}", "'row_wise'"),
        ("embedding: {budget: lots}", "512MB"),
        ("train: 3", "section"),
        ("# nothing", "is empty"),
        ("train: {}\ntrain: {}", "line 2 is not valid YAML: the key 'train' appears twice"),
        ("train:\n\tepochs: 1", "not tabs"),
        ("data: {label: été}\n```", "Remove the ``` lines"),
        ("data: {cache: '" + "1" * 400 + "'}", "512MB"),
        ("k0: &k0 [1]\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}]\n" for n in range(40)), "deeper than"),
        ("features:\n  *_id: {}", "Quote a pattern"),
        ("a,b\n1,2", "--data"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a: " + "[" * 5000, "deeper than"),
        ("a: &a [*a]", "aliases"),
        ("k0: &k0 [1,1,1,1]\n" + "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n},' * 9}]\n" for n in range(12)), "aliases"),
        ("#" * (9 << 20), "larger than 8 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(UserError) as caught:
        load(tmp_path, text)
    assert message in str(caught.value) and "c.yaml" in str(caught.value)


@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPES.glob("*.yaml")))
def test_recipes_load_by_name(recipe):
    assert load_config(recipe) == load_config(RECIPES / f"{recipe}.yaml") != load_config()


def test_damaged_configs_end_in_a_result_or_a_clear_error(tmp_path):
    rng = random.Random(0)
    original = (RECIPES / "frappe.yaml").read_text()
    refused = 0
    for _ in range(400):
        text = list(original)
        for _ in range(rng.randint(1, 4)):
            text[rng.randrange(len(text))] = rng.choice(
                [*"{}[]:,&*!|>'\"%@-?\n\t\0 1.", "<<: ", "!!int ", "!!set ", ""]
            )
        try:
            load(
                tmp_path,
                "".join(text),
                "".join(rng.choices(["train", "data", ".", "=", "seed", '"', "[", "1"], k=5))
                if rng.random() < 0.3
                else "train.seed=1",
            )
        except UserError:
            refused += 1
    assert 100 < refused < 400
