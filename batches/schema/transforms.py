"""Checks the transforms, lets them learn from the training rows, and fits the features that read their results."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError, is_list
from jagline.batches.encode.statistics import Statistics
from jagline.batches.features.labels.registry import label_of
from jagline.batches.features.registry import feature_of
from jagline.batches.features.rows import reading
from jagline.batches.features.transforms.base import Operands, Transform
from jagline.batches.features.transforms.derived import ARRAY_PREFIX, transform_inputs, transforms_of, with_derived
from jagline.batches.keys.hashing import uniform
from jagline.batches.planning.plan import DataPlan
from jagline.batches.schema.profile import SAMPLE_SALT, ColumnProfile
from jagline.batches.schema.profiling import training_columns
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.configs.data import FeatureConfig
from jagline.configs.run import RunConfig
from jagline.configs.transforms import TransformConfig

_COUNTED_KEYS = 16_000_000  # over all results


@dataclass
class ResolvedTransforms:
    transforms: dict[str, TransformConfig] = field(default_factory=dict)
    profiles: dict[str, ColumnProfile] = field(default_factory=dict)  # the profiles of their results
    arrays: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)  # what their features have fitted
    learned: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)  # what they have learned themselves


def resolve_transforms(plan: DataPlan, config: RunConfig, known: Statistics, learns: bool = True) -> ResolvedTransforms:
    """Lets the transforms learn in one pass over the training rows, and profiles their results in a second.

    `config` must have its tasks and features resolved. If `learns` is false, they keep what they have in `known`.
    """
    if not config.transforms:
        return ResolvedTransforms()
    source = plan.selection.source
    checked = {transform.name: _checked(transform, source, config) for transform in transforms_of(config)}
    config = config.replace(transforms=checked)
    resolved = ResolvedTransforms(learned=_learn(plan, config, transforms_of(config, known)) if learns else {})
    transforms = transforms_of(config, Statistics(arrays=resolved.learned) if learns else known)
    kinds: dict[str, pa.DataType] = {}
    columns = [column.name for column in transform_inputs(config)]
    limit = config.data.profile_rows
    for rows, row_ids in training_columns(plan, columns, limit):
        with _locating(source, row_ids):
            derived = with_derived(rows, transforms, row_ids)
            draws = uniform(row_ids, SAMPLE_SALT) * min(plan.rows, limit)
            for name, transform in config.transforms.items():
                if name not in kinds:
                    kinds[name] = _checked_result(name, derived[name], transform.feature, len(row_ids))
                    counted = _COUNTED_KEYS // len(transforms) if feature_of(name, transform.feature).table else 0
                    resolved.profiles[name] = ColumnProfile(kinds[name], transform.feature, counted)
                with reading(name):
                    resolved.profiles[name].add(derived[name], row_ids, draws)
    for name, transform in config.transforms.items():
        fit = feature_of(name, transform.feature).fit(kinds[name], resolved.profiles[name])
        resolved.transforms[name] = transform.replace(feature=fit.config)
        for key, array in fit.arrays.items():
            resolved.arrays.setdefault(key, {})[name] = array
    return resolved


def _checked(transform: Transform, source: Source, run: RunConfig) -> TransformConfig:
    """Checks a transform's config, and returns it complete but for the keys that its feature fits."""
    config = transform.config
    key = f"transforms.{transform.name}"
    if source.find(transform.name):
        raise UserError(f"{key}: {source.name} has a column of that name. Give the transform another.")
    common = {"type", "of", "feature"}
    if extra := [name for name, value in config if value is not None and name not in transform.keys | common]:
        raise UserError(f"{key}.{extra[0]} does not apply to a transform of type {config.type}. Remove it.")
    fewest, most = transform.arity
    if not fewest <= len(config.of) <= (most or len(config.of)):
        wanted = f"{fewest} or more" if most is None else f"{fewest} to {most}"
        if fewest == most:
            wanted = str(fewest)
        raise UserError(f"{key}.of: a {config.type} takes {wanted} columns, not {len(config.of)}.")
    names = [name if name in run.transforms else source.require(name) for name in config.of]
    labels = {source.require(str(task.label)) for task in run.tasks.values()}
    kinds = [None if name in run.transforms else source.schema.field(name).type for name in names]
    for name, kind, column in zip(names, kinds, transform.inputs(), strict=True):
        if name in labels:
            raise UserError(f"{key}.of: {name!r} is a label, which is not known when you predict.")
        if kind is not None and is_list(kind) != column.listed:
            needed = "lists" if column.listed else "single values"
            raise UserError(f"{key}.of: column {name!r} holds {kind}, and a {config.type} needs {needed} there.")
    config = type(transform)(transform.name, config.replace(of=names)).resolve(kinds, run)
    feature = transform.reading()
    allowed = {"type", *feature_of(transform.name, feature).keys} - {"weights"}
    if extra := [name for name, value in feature if value is not None and name not in allowed]:
        raise UserError(f"{key}.feature.{extra[0]} does not apply to a feature of type {feature.type}. Remove it.")
    return config.replace(feature=feature)


def _checked_result(name: str, result: pa.Array, config: FeatureConfig, rows: int) -> pa.DataType:
    """Checks what a transform has returned, and returns its type."""
    if not isinstance(result, pa.Array) or len(result) != rows:
        raise UserError(f"transforms.{name}: `apply` must return an Arrow array with one value per row.")
    feature = feature_of(name, config)
    if not (feature.takes_lists if is_list(result.type) else feature.takes_scalars):
        raise UserError(f"transforms.{name}.feature.type cannot be {config.type}, as the result holds {result.type}.")
    return result.type


def learn_from_held_out(plan: DataPlan, config: RunConfig, known: Statistics) -> dict[str, dict[str, np.ndarray]]:
    """Returns the arrays that change when the transforms learn from the plan's rows, on top of what they know."""
    return _learn(plan, config, transforms_of(config, known), final=True)


def _learn(
    plan: DataPlan, config: RunConfig, transforms: Sequence[Transform], final: bool = False
) -> dict[str, dict[str, np.ndarray]]:
    """Feeds the plan's rows to the transforms' learners, and returns their arrays by name and transform."""
    learning = [transform for transform in transforms if type(transform).learner is not Transform.learner]
    budget = config.data.transform_budget // max(len(learning), 1)
    learners = []
    for transform in learning:
        learner = transform.final_learner(config, budget) if final else transform.learner(config, budget)
        if learner:
            learners.append((transform, learner))
    if not learners:
        return {}
    for transform, _ in learners:
        if derived := [name for name in transform.config.of if name in config.transforms]:
            raise UserError(
                f"transforms.{transform.name}.of: a {transform.config.type} reads columns of the data, and "
                f"{derived[0]!r} is a transform. For a combination of IDs, list their columns."
            )
    labels = [label_of(name, task) for name, task in config.tasks.items()]
    columns = [*(name for transform, _ in learners for name in transform.config.of)]
    columns += [str(task.label) for task in config.tasks.values()]
    for rows, row_ids in training_columns(plan, columns, config.data.profile_rows):
        with _locating(plan.selection.source, row_ids):
            targets = {}
            for label in labels:
                with reading(label.config.label):
                    targets[label.name] = label.encode(rows[str(label.config.label)])
            for transform, learner in learners:
                with reading(transform.config.of[0]):
                    learner.add(Operands([rows[name] for name in transform.config.of], row_ids), targets)
    learned: dict[str, dict[str, np.ndarray]] = {}
    for transform, learner in learners:
        for key, array in learner.result().items():
            learned.setdefault(ARRAY_PREFIX + key, {})[transform.name] = array
    return learned


@contextmanager
def _locating(source: Source, row_ids: np.ndarray) -> Iterator[None]:
    """Turns an error about a value into one that names its source, column and row."""
    try:
        yield
    except BadValueError as error:
        row = "" if error.row is None else f", row {row_ids[error.row] + 1:,}"
        raise UserError(f"{source.name}, column {error.column!r}{row}: {error.problem}") from None
