"""Turns the `schema.json` of the Tencent TAAC PCVR layout into a config for the general reader."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.configs.data import FeatureConfig, SequenceConfig
from jagline.configs.run import RunConfig
from jagline.configs.section import matching
from jagline.configs.tasks import TaskConfig
from jagline.configs.yaml_text import read_text

DEFAULT_MAX_LENGTH = 256
TASK = TaskConfig(label="label_type", positive=2, missing="negative")
_SECTIONS = {"user_int", "item_int", "user_dense", "seq"}

Count = Annotated[int, Field(ge=0, strict=True)]
Size = Annotated[int, Field(ge=1, le=1 << 20, strict=True)]


class Domain(BaseModel):
    """One behaviour sequence. Each of its features is a feature ID and a vocabulary size."""

    model_config = ConfigDict(defer_build=True)
    prefix: str
    ts_fid: Count | None = None
    features: list[tuple[Count, Count]]

    @property
    def vocabularies(self) -> dict[int, int]:
        """The vocabulary size of each feature but the time, by feature ID."""
        return {fid: vocab for fid, vocab in self.features if fid != self.ts_fid}


class PCVRSchema(BaseModel):
    """The content of a `schema.json`.

    An integer feature is its feature ID, vocabulary size and length. A dense feature is its feature ID and length.
    """

    model_config = ConfigDict(defer_build=True)
    user_int: list[tuple[Count, Count, Size]]
    item_int: list[tuple[Count, Count, Size]]
    user_dense: list[tuple[Count, Size]]
    seq: dict[str, Domain]

    def features(self) -> dict[str, FeatureConfig]:
        features = {}
        for group, entries in (("user_int", self.user_int), ("item_int", self.item_int)):
            for fid, vocab, dim in entries:
                features[f"{group}_feats_{fid}"] = FeatureConfig(
                    type="id", padding_below=1, limit=vocab, multi=dim > 1 or None, length=dim
                )
        for fid, dim in self.user_dense:
            features[f"user_dense_feats_{fid}"] = FeatureConfig(type="vector", length=dim)
        for domain in self.seq.values():
            for fid, vocab in domain.vocabularies.items():
                features[f"{domain.prefix}_{fid}"] = FeatureConfig(type="id", padding_below=1, limit=vocab)
        return features

    def sequences(self) -> dict[str, SequenceConfig]:
        return {
            name: SequenceConfig(
                columns=[f"{domain.prefix}_{fid}" for fid in domain.vocabularies],
                times=None if domain.ts_fid is None else f"{domain.prefix}_{domain.ts_fid}",
                max_length=DEFAULT_MAX_LENGTH,
                newest="first",
                future="keep",  # as the competition's loader does
                ragged=True,
            )
            for name, domain in self.seq.items()
        }

    def check_columns(self, source: Source, path: Path) -> None:
        for column in [*self.features(), *filter(None, (sequence.times for sequence in self.sequences().values()))]:
            if source.find(column) is None:
                why = f" ({source.skipped[column]})" if column in source.skipped else ""
                raise UserError(f"{path} names the column {column!r}, which {source.name} lacks{why}.")


def read_schema(path: Path) -> PCVRSchema:
    """Reads a `schema.json`, and raises `UserError` if it is not valid."""
    try:
        schema = PCVRSchema.model_validate(json.loads(read_text(path), object_pairs_hook=_without_repeats))
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(
            f"{path} is not a PCVR schema: at {'.'.join(map(str, first['loc'])) or 'the top'}, {first['msg'].lower()}."
        ) from None
    except UserError:
        raise
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    groups: dict[str, Any] = {"user_int": schema.user_int, "item_int": schema.item_int, "user_dense": schema.user_dense}
    for name, entries in (groups | {f"seq.{name}": domain.features for name, domain in schema.seq.items()}).items():
        fids = [entry[0] for entry in entries]
        if len(set(fids)) < len(fids):
            raise UserError(f"{path} lists feature {max(fids, key=fids.count)} twice under {name}.")
    return schema


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise ValueError(f"the key {max(keys, key=keys.count)!r} appears twice")
    return dict(pairs)


def find_schema(config: RunConfig, source: Source) -> Path | None:
    """Returns the PCVR `schema.json` in or beside the training data. Other files of that name are ignored."""
    if not config.data.train or not config.data.infer:
        return None
    location = Path(config.data.train[0])
    path = (location if location.is_dir() else location.parent) / "schema.json"
    if not path.is_file():
        return None
    text = path.read_bytes()[: 1 << 20]
    has_sections = any(f'"{section}"'.encode() in text for section in _SECTIONS - {"seq"})
    is_pcvr = has_sections or source.find("label_type") is not None
    return path if is_pcvr or not (config.data.label or config.tasks) else None


def with_pcvr_schema(config: RunConfig, source: Source) -> RunConfig:
    """Returns `config` laid over what the data's `schema.json` says, if it has one."""
    path = find_schema(config, source)
    if path is None:
        return config
    schema = read_schema(path)
    schema.check_columns(source, path)
    features = {}
    for column, feature in schema.features().items():
        for pattern in matching(config.features, column):
            feature = feature.overlay(config.features[pattern])
        features[column] = feature
    sequences = {name: sequence for name, sequence in schema.sequences().items() if sequence.columns}
    for name, given in config.sequences.items():
        base = sequences.get(name, given)
        sequences[name] = base.overlay(given).replace(columns=given.columns or base.columns)
    data = config.data
    tasks = config.tasks
    if not tasks and data.label in ([], [TASK.label]):
        tasks = {"conversion": TASK}
    data = data.replace(
        infer=False,
        time=data.time or "timestamp",
        split=data.split or "tail",
        valid_ratio=0.1 if data.valid_ratio is None else data.valid_ratio,
    )
    return config.replace(data=data, tasks=tasks, features=config.features | features, sequences=sequences)
