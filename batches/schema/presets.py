"""Ways to train small data, as config keys. Inference takes the first, and the search tries them all."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from jagline.batches.features.layout import layout_of
from jagline.configs.data import FeatureConfig
from jagline.configs.loading import flatten, load_config
from jagline.configs.run import RunConfig
from jagline.configs.section import matching
from jagline.configs.transforms import TransformConfig

# A user who sets one of these has taken the model into their own hands.
_TUNING_KEYS = (
    "model.*",
    "transforms.*",
    *(f"embedding*.{key}" for key in ("optimizer.*", "l2", "l2_scope", "init_range", "dim", "reinitialize*")),
    *(f"train.{key}" for key in ("epochs", "max_steps", "batch_size", "optimizer.*", "decay", "warmup_steps")),
    "train.average_steps",
)
_FEWEST_ROWS = 1000
# Rows times the head's inputs, and those inputs: all candidates together then take a few minutes of one core at most.
_MOST_WORK = 60_000_000
_MOST_INPUTS = 1500
_PRIOR_ROWS = 5
_MANY_AMOUNTS = 2
_PIECES = 16
_MANY_VALUES = 50
_MOST_RATES = 45
_MOST_RATE_INPUTS = 256
_DECAYED_STEPS_PER_EPOCH = 64
_DECAYED_EPOCHS = 8


@dataclass(frozen=True)
class Preset:
    name: str
    meaning: str
    keys: dict[str, Any]
    features: dict[str, FeatureConfig] = field(default_factory=dict)
    transforms: dict[str, TransformConfig] = field(default_factory=dict)

    def applied(self, config: RunConfig, given: RunConfig) -> RunConfig:
        """`config` under all of the preset that the user's config, `given`, leaves open."""
        taken = _set_keys(given)
        keys = self.keys
        # A learning rate or a width suits only the optimizer or the head that it was chosen for.
        owned = tuple(key.removesuffix("name") for key, value in keys.items() if _renamed(key, value, taken))
        config = load_config(config, {k: v for k, v in keys.items() if k not in taken and not k.startswith(owned)})
        features = {column: own for column, own in self.features.items() if not matching(given.features, column)}
        return config.replace(features=config.features | features, transforms=self.transforms | config.transforms)


def is_untuned(given: RunConfig) -> bool:
    return not any(matching(_TUNING_KEYS, key) for key in _set_keys(given))


def with_validation(config: RunConfig, given: RunConfig, rows: int, fresh: bool) -> RunConfig:
    """The defaults that rest on validation rows. `given` is the user's config, and `fresh` false in a warm start."""
    config = config.replace(train=config.train.replace(calibrate=config.train.calibrate is not False))
    if not (fresh and is_untuned(given)):
        return config
    if all(task.type == "binary" for task in config.tasks.values()) and config.train.calibrate:
        # Once scores are calibrated it follows the AUC, with less noise.
        monitor = "weighted_logloss" if config.data.weight else "logloss"
        config = config.replace(train=config.train.replace(monitor=config.train.monitor or monitor))
    if not is_small(config, rows):
        return config
    return damped(config.train.batch_size or 1, rows).applied(config, given)


def _set_keys(given: RunConfig) -> dict[str, Any]:
    return {key: value for key, value in flatten(given.model_dump(exclude_unset=True)).items() if value != {}}


def _renamed(key: str, value: Any, taken: Mapping[str, Any]) -> bool:
    return key.endswith(".name") and taken.get(key) not in (None, value)


def is_small(config: RunConfig, rows: int) -> bool:
    """Whether many passes over these training rows are cheap. `config` has its features resolved."""
    layout = layout_of(config, {})
    events = sum(sequence.max_length * len(sequence.tables) for sequence in layout.sequences)
    pooled = 4 * sum(len(sequence.tables) for sequence in layout.sequences)
    inputs = (len(layout.fields) + pooled + events // 4) * layout.dim + layout.dense_width
    return rows >= _FEWEST_ROWS and inputs <= _MOST_INPUTS and rows * max(inputs, 128) <= _MOST_WORK


def damped(batch_size: int, rows: int) -> Preset:
    """Adagrad's first step on a row is as long as any, so one occurrence of an ID is learned like a thousand.

    A sum of squares that starts as if a few rows had been seen makes the steps follow the evidence.
    """
    return Preset(
        "damped",
        "rare IDs learn slowly, and the head's weights are averaged",
        {
            "embedding.optimizer.name": "adagrad",
            "embedding.optimizer.lr": 0.15,
            "embedding.optimizer.initial_accumulator": float(f"{_PRIOR_ROWS / batch_size**2:.1g}"),
            "model.name": "gated",
            "model.hidden": [128, 64],
            "train.optimizer.lr": 0.003,
            "train.average_steps": min(math.ceil(rows / batch_size), 128),
        },
    )


def candidates(config: RunConfig, rows: int, distinct: Mapping[str, int]) -> Iterator[Preset]:
    """For a resolved config, whose tables have met `distinct` IDs each."""
    batch_size = config.train.batch_size or 1
    steps = math.ceil(rows / batch_size)
    first = damped(batch_size, rows)
    yield first
    eager = {"train.eval_every_steps": math.ceil(steps / 3), "train.patience": 5}
    yield Preset(
        "eager",
        "IDs learn at once, and validation runs three times an epoch",
        {**eager, "train.average_steps": first.keys["train.average_steps"]},
    )
    members = {column for sequence in config.sequences.values() for column in sequence.columns}
    numbers = {name: own for name, own in config.features.items() if own.type == "number" and name not in members}
    if sum(not number.as_id for number in numbers.values()) >= _MANY_AMOUNTS:
        features = dict.fromkeys(numbers, FeatureConfig(buckets=0, pieces=_PIECES))
        yield Preset("smooth", "as damped, with numbers in linear pieces and not in buckets", first.keys, features)
    ids = {
        column: distinct.get(feature.table or column, 0)
        for column, feature in config.features.items()
        if feature.type == "id" and not feature.multi and column not in members
    }
    largest = sorted(ids.values())[-2:]
    if math.prod(largest) < _MANY_VALUES:  # so few IDs and pairs that the embeddings learn them all
        return
    repeats = {
        f"contains({column}, {table})": TransformConfig(type="contains", of=[column, table])
        for column in sorted(members)
        if (table := config.features[column].table or "") in ids
    }
    if rates := _label_rates(config, sorted(ids, key=lambda column: -ids[column])):
        keys = first.keys | {"embedding.optimizer.lr": 0.05, "train.patience": 3}
        yield Preset(
            "rates", "as damped, with the label rates of IDs and of their pairs", keys, transforms=rates | repeats
        )
    tables = map(config.embedding.table, layout_of(config, {}).id_columns.values())
    whole = all(table.encoding == "vocabulary" and table.sharding in ("auto", "data_parallel") for table in tables)
    # With events it would cost as much as all the others together.
    if whole and largest[-1] >= _MANY_VALUES and not config.sequences:
        yield _decayed(rows, [column for column, feature in config.features.items() if feature.as_id])


def _label_rates(config: RunConfig, columns: list[str]) -> dict[str, TransformConfig]:
    """Of the columns with the most values first: each alone, and each pair."""
    task = next(iter(config.tasks.values()))
    room = min(_MOST_RATES, _MOST_RATE_INPUTS // (1 + len(task.classes or [0])))
    pairs = sorted(combinations(range(min(len(columns), room)), 2), key=max)
    groups = [[column] for column in columns[: max(room // 2, 1)]] + [[columns[a], columns[b]] for a, b in pairs]
    return {f"rate({' x '.join(group)})": TransformConfig(type="label_rate", of=group) for group in groups[:room]}


def _decayed(rows: int, whole_numbers: list[str]) -> Preset:
    """The way of the BARS benchmark, for labels that follow from combinations of IDs."""
    return Preset(
        "decayed",
        "many passes, under batch norm and an L2 penalty on whole tables",
        {
            "embedding.dim": 32,
            "embedding.min_count": 1,
            "embedding.unseen_rate": 0.0,
            "embedding.init_range": [-0.0002, 0.0002],
            "embedding.l2": 0.1,
            "embedding.l2_scope": "table",
            "embedding.optimizer.name": "adam",
            "embedding.optimizer.lr": 0.001,
            "model.name": "mlp",
            "model.batch_norm": True,
            "train.batch_size": 1 << max(int(math.log2(rows / _DECAYED_STEPS_PER_EPOCH)), 5),
            "train.epochs": _DECAYED_EPOCHS,
            "train.optimizer.lr": 0.01,
            "train.decay": "linear",
            "train.decay_to": 0.0,
            "train.patience": None,
        },
        dict.fromkeys(whole_numbers, FeatureConfig(type="id")),  # as numbers they would drown the small embeddings
    )
