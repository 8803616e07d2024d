"""PERSIA's two YAML configs: the slots, which of them share a table, and the tables' capacity."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, Field, ValidationError

from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.section import Flag, Name, Section
from jagline.configs.yaml_text import parse_yaml, read_text
from jagline.trainer.persia.contents import Contents
from jagline.trainer.persia.env import EMBEDDING_CONFIG_VARIABLE, GLOBAL_CONFIG_VARIABLE

Parsed = TypeVar("Parsed", bound=Section)


class HashStack(Section):
    hash_stack_rounds: int = Field(default=0, ge=0)
    embedding_size: int = Field(default=0, ge=0, lt=2**32)


class Slot(Section):
    dim: int = Field(ge=1, le=2048)
    embedding_summation: Flag = True
    sample_fixed_size: int = Field(default=10, ge=1)
    sqrt_scaling: Flag = False
    hash_stack_config: HashStack = HashStack()
    index_prefix: int = 0

    @property
    def rounds(self) -> int:
        return self.hash_stack_config.hash_stack_rounds

    @property
    def table_shape(self) -> dict[str, int]:
        """The settings that must be equal for two slots, or a slot and a checkpoint, to share rows."""
        return {"dim": self.dim, **(self.hash_stack_config.model_dump() if self.rounds else {})}


class _EmbeddingFile(Section):
    slots_config: dict[Name, Slot] = Field(min_length=1)
    feature_groups: dict[Name, list[Name]] | None = None
    feature_index_prefix_bit: int = 8


class _Lenient(Section):
    """A section that ignores unknown keys. Most of the global config tunes servers, which do not exist here."""

    model_config = ConfigDict(extra="ignore")


class _Server(_Lenient):
    capacity: int = Field(default=10**9, ge=1)


class _Inference(_Lenient):
    embedding_checkpoint: str | None = None


class _Common(_Lenient):
    job_type: str = "Train"
    infer_config: _Inference = _Inference()


class _GlobalFile(Section):
    common_config: _Common = _Common()
    embedding_parameter_server_config: _Server = _Server()
    embedding_worker_config: _Lenient = _Lenient()


@dataclass(frozen=True)
class Slots:
    slots: dict[str, Slot]
    table_of: dict[str, str]  # the name of each slot's table
    capacity: int
    checkpoint: str | None  # a folder to load at the start

    @property
    def tables(self) -> dict[str, Slot]:
        """Each table, with one of its slots."""
        return {table: self.slots[slot] for slot, table in self.table_of.items()}

    def table(self, slot: str) -> str:
        if slot not in self.slots:
            raise UserError(f"Feature {slot!r} is not in the config's slots_config. {suggestion(slot, self.slots)}")
        return self.table_of[slot]

    def check(self, contents: Contents) -> Contents:
        for ids in contents.ids:
            self.table(ids.name)
        return contents

    @staticmethod
    def read(embedding_path: str | None, global_path: str | None) -> "Slots":
        if not embedding_path:
            raise UserError(
                f"There is no embedding config. Set {EMBEDDING_CONFIG_VARIABLE} to its YAML file, or pass it to "
                "ensure_persia_service."
            )
        embedding = _parse(_EmbeddingFile, embedding_path)
        settings = _parse(_GlobalFile, global_path) if global_path else _GlobalFile()
        common = settings.common_config
        return Slots(
            embedding.slots_config,
            _tables(embedding.slots_config, embedding.feature_groups or {}),
            settings.embedding_parameter_server_config.capacity,
            common.infer_config.embedding_checkpoint if common.job_type == "Infer" else None,
        )


def config_paths() -> tuple[str | None, str | None]:
    return os.environ.get(EMBEDDING_CONFIG_VARIABLE), os.environ.get(GLOBAL_CONFIG_VARIABLE)


def _parse(kind: type[Parsed], path: str) -> Parsed:
    content: Any = parse_yaml(read_text(Path(path)), path)
    try:
        return kind.model_validate(content or {})
    except ValidationError as error:
        problems = "; ".join(
            f"{'.'.join(map(str, problem['loc'])) or 'the top level'}: "
            + ("there is no such key" if problem["type"] == "extra_forbidden" else problem["msg"].lower())
            for problem in error.errors()[:3]
        )
        raise UserError(f"Correct the config {path}: {problems}.") from None


def _tables(slots: Mapping[str, Slot], groups: Mapping[str, list[str]]) -> dict[str, str]:
    for name, slot in slots.items():
        if slot.rounds and not slot.hash_stack_config.embedding_size:
            raise UserError(f"Slot {name!r} has hash_stack_rounds. Give it an embedding_size of 1 or more too.")
    grouped: dict[str, str] = {}
    for group, members in groups.items():
        if group in slots and group not in members:
            raise UserError(f"The feature group {group!r} has the name of a slot outside it. Rename the group.")
        for name in members:
            if name not in slots:
                raise UserError(f"The feature group {group!r} lists no known slot {name!r}. {suggestion(name, slots)}")
            if grouped.setdefault(name, group) != group:
                raise UserError(f"Slot {name!r} is in the groups {grouped[name]!r} and {group!r}. Keep it in one.")
            if slots[name].table_shape != slots[members[0]].table_shape:
                raise UserError(
                    f"Slots {members[0]!r} and {name!r} share the rows of the group {group!r}. "
                    "Give them the same dim and hash_stack_config."
                )
    return {name: grouped.get(name, name) for name in slots}
