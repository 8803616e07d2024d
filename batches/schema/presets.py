"""Ways to train small data, as sets of config keys. `damped` is the default, and the search tries them all."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from jagline.batches.features.layout import layout_of
from jagline.batches.schema.defaults import power_of_two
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
_KEYS_AFTER_ENCODING = ("model.*", "train.*", "embedding.optimizer.*", "embedding.dim")
_FEWEST_ROWS = 1000
# Rows times the head's inputs, and those inputs: all candidates together then take a few minutes of one core at most.
_MOST_WORK = 60_000_000
_MOST_INPUTS = 1500
_PRIOR_ROWS = 5
# With fewer rows, training takes seconds anyway, and the settings that hasten it validate a little worse.
_FEWEST_ROWS_TO_HASTEN = 5000
_MANY_FIELDS = 8
_NARROW_DIM = 8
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

    @property
    def changes_encoding(self) -> bool:
        """Whether it may encode a row otherwise than the plain config does."""
        encoding_keys = [key for key in self.keys if not matching(_KEYS_AFTER_ENCODING, key)]
        return bool(self.features or self.transforms or encoding_keys)

    def applied(self, config: RunConfig, given: RunConfig) -> RunConfig:
        """Returns `config` with every part of the preset that the user's config, `given`, leaves open."""
        user_keys = _set_keys(given)
        # A learning rate or a width suits only the optimizer or the head that it was chosen for.
        replaced_sections = tuple(
            key.removesuffix("name")
            for key, name in self.keys.items()
            if key.endswith(".name") and user_keys.get(key) not in (None, name)
        )
        keys = {
            key: value
            for key, value in self.keys.items()
            if key not in user_keys and not key.startswith(replaced_sections)
        }
        config = load_config(config, keys)
        features = {
            column: feature for column, feature in self.features.items() if not matching(given.features, column)
        }
        return config.replace(features=config.features | features, transforms=self.transforms | config.transforms)


def is_untuned(given: RunConfig) -> bool:
    return not any(matching(_TUNING_KEYS, key) for key in _set_keys(given))


def with_validation(config: RunConfig, given: RunConfig, rows: int, fresh: bool) -> RunConfig:
    """Adds the defaults that need validation rows. `given` is the user's config; `fresh` is false in a warm start."""
    config = config.replace(train=config.train.replace(calibrate=config.train.calibrate is not False))
    if not (fresh and is_untuned(given)):
        return config
    if all(task.type == "binary" for task in config.tasks.values()) and config.train.calibrate:
        # Once scores are calibrated it follows the AUC, with less noise.
        monitor = "weighted_logloss" if config.data.weight else "logloss"
        config = config.replace(train=config.train.replace(monitor=config.train.monitor or monitor))
    if not is_small(config, rows):
        return config
    return damped(config, given, rows).applied(config, given)


def _set_keys(given: RunConfig) -> dict[str, Any]:
    return {key: value for key, value in flatten(given.model_dump(exclude_unset=True)).items() if value != {}}


def is_small(config: RunConfig, rows: int) -> bool:
    """Whether many passes over these training rows are cheap. `config` has its features resolved."""
    layout = layout_of(config, {})
    events = sum(sequence.max_length * len(sequence.tables) for sequence in layout.sequences)
    pooled = 4 * sum(len(sequence.tables) for sequence in layout.sequences)
    inputs = (len(layout.fields) + pooled + events // 4) * layout.dim + layout.dense_width
    return rows >= _FEWEST_ROWS and inputs <= _MOST_INPUTS and rows * max(inputs, 128) <= _MOST_WORK


def damped(config: RunConfig, given: RunConfig, rows: int) -> Preset:
    """Returns the preset that small data gets without a search, and on which most candidates build.

    Adagrad's first step on a table's row is as long as any, so an ID that occurs once is learned like one that occurs
    a thousand times. Starting its sum of squares as if a few rows had been seen makes the steps follow the evidence.
    """
    is_hastened = rows >= _FEWEST_ROWS_TO_HASTEN
    # With many fields, narrower ones and batches of twice the usual size validate as well, in half the time.
    is_narrowed = is_hastened and len(layout_of(config, {}).fields) >= _MANY_FIELDS
    batch_size = config.train.batch_size or 1
    if is_narrowed and not given.train.batch_size and is_small(config, rows):
        batch_size = power_of_two(3 * math.sqrt(rows), low=batch_size)
    keys = {
        "embedding.optimizer.name": "adagrad",
        "embedding.optimizer.lr": 0.15,
        "embedding.optimizer.initial_accumulator": float(f"{_PRIOR_ROWS / batch_size**2:.1g}"),
        "model.name": "gated",
        "model.hidden": [128, 64],
        "train.batch_size": batch_size,
        "train.optimizer.lr": 0.005 if is_hastened else 0.003,
        "train.average_steps": min(math.ceil(rows / batch_size), 128),
    }
    if is_narrowed and not config.sequences:
        keys["embedding.dim"] = _NARROW_DIM
    return Preset("damped", "rare IDs learn slowly, and the head's weights are averaged", keys)


def candidates(config: RunConfig, given: RunConfig, rows: int, distinct: Mapping[str, int]) -> list[Preset]:
    """Returns the presets that suit the data. The likeliest winners come first, so that the others can stop early.

    Args:
        config: The resolved config.
        given: The user's config.
        rows: The number of training rows.
        distinct: The number of IDs that each table has met.
    """
    base = damped(config, given, rows)
    events = {column for sequence in config.sequences.values() for column in sequence.columns}
    ids = {
        column: distinct.get(feature.table or column, 0)
        for column, feature in config.features.items()
        if feature.type == "id" and not feature.multi and column not in events
    }
    suitable = [_rates(config, base, ids, events), base, _smooth(config, base, events), _eager(base, rows)]
    suitable.append(_decayed(config, rows, ids))
    return [preset for preset in suitable if preset]


def _eager(base: Preset, rows: int) -> Preset:
    steps_per_epoch = math.ceil(rows / base.keys["train.batch_size"])
    keys = {key: value for key, value in base.keys.items() if not key.startswith("embedding.optimizer.")}
    keys |= {"train.eval_every_steps": math.ceil(steps_per_epoch / 3), "train.patience": 5}
    return Preset("eager", "IDs learn at once, and validation runs three times an epoch", keys)


def _smooth(config: RunConfig, base: Preset, events: set[str]) -> Preset | None:
    numbers = {
        column: feature
        for column, feature in config.features.items()
        if feature.type == "number" and column not in events
    }
    if sum(not number.as_id for number in numbers.values()) < _MANY_AMOUNTS:
        return None
    features = dict.fromkeys(numbers, FeatureConfig(buckets=0, pieces=_PIECES))
    return Preset("smooth", "numbers are read in linear pieces, and not in buckets", base.keys, features)


def _rates(config: RunConfig, base: Preset, ids: Mapping[str, int], events: set[str]) -> Preset | None:
    """`ids` has the number of values of each column of single IDs."""
    if math.prod(sorted(ids.values())[-2:]) < _MANY_VALUES:  # so few IDs and pairs that the embeddings learn them all
        return None
    rates = _label_rates(config, sorted(ids, key=lambda column: -ids[column]))
    if not rates:
        return None
    repeats = {
        f"contains({column}, {table})": TransformConfig(type="contains", of=[column, table])
        for column in sorted(events)
        if (table := config.features[column].table or "") in ids
    }
    keys = base.keys | {"embedding.optimizer.lr": 0.05, "train.optimizer.lr": 0.003}
    # The rates of rare IDs gain from every row, whereas steps on the held-out rows make the log loss worse.
    keys["train.final_pass"] = "tallies"
    meaning = "the model also reads the mean label of each ID, and of pairs of IDs"
    return Preset("rates", meaning, keys, transforms=rates | repeats)


def _label_rates(config: RunConfig, columns: list[str]) -> dict[str, TransformConfig]:
    """Returns the rates of single columns and of pairs that there is room for, preferring the first columns."""
    task = next(iter(config.tasks.values()))
    room = min(_MOST_RATES, _MOST_RATE_INPUTS // (1 + len(task.classes or [0])))
    pairs = sorted(combinations(range(min(len(columns), room)), 2), key=max)
    groups = [[column] for column in columns[: max(room // 2, 1)]] + [[columns[a], columns[b]] for a, b in pairs]
    return {f"rate({' x '.join(group)})": TransformConfig(type="label_rate", of=group) for group in groups[:room]}


def _decayed(config: RunConfig, rows: int, ids: Mapping[str, int]) -> Preset | None:
    """Returns the recipe of the BARS benchmark, which suits labels that follow from combinations of IDs."""
    tables = map(config.embedding.table, layout_of(config, {}).id_columns.values())
    can_decay = all(table.encoding == "vocabulary" and table.sharding in ("auto", "data_parallel") for table in tables)
    # With sequences it would cost as much as all the other candidates together.
    if not can_decay or max(ids.values(), default=0) < _MANY_VALUES or config.sequences:
        return None
    whole_numbers = [column for column, feature in config.features.items() if feature.as_id]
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
            "train.batch_size": power_of_two(rows / _DECAYED_STEPS_PER_EPOCH, low=32),
            "train.epochs": _DECAYED_EPOCHS,
            "train.optimizer.lr": 0.01,
            "train.decay": "linear",
            "train.decay_to": 0.0,
            "train.patience": None,
        },
        dict.fromkeys(whole_numbers, FeatureConfig(type="id")),  # as numbers they would drown the small embeddings
    )
