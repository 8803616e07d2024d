"""A job's data: where the config says it is, or in memory. Imports no torch."""

import json
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

from jagline.batches.sources.base import Source
from jagline.batches.sources.joined import with_joins
from jagline.batches.sources.opening import open_source, redact
from jagline.configs.errors import UserError
from jagline.configs.run import RunConfig
from jagline.trainer.files import checksum

IN_MEMORY = "<in memory>"


def open_rows(location: Any, config: RunConfig, like: Source | None = None) -> Source:
    """The rows at `location`, read as `config` says, with its side tables joined on: those of `like`, if given."""
    if isinstance(location, list) and IN_MEMORY in location:
        raise UserError(
            "This config comes from a run on data in memory. Pass the data again, as --data, --valid or --test."
        )
    text_columns = [column for column, feature in config.features.items() if feature.text]
    source = open_source(location, config.data.text, text_columns)
    joins = getattr(like, "side_tables", None) or config.data.joins
    return with_joins(source, joins, config.data.text, text_columns) if joins else source


@dataclass
class Inputs:
    train: Source
    valid: Source | None
    test: Source | None

    @staticmethod
    def open(config: RunConfig, in_memory: Mapping[str, Any], train: Source | None = None) -> "Inputs":
        """Pass `train` to open the other two anew, once inference has found which columns are text."""
        locations = {
            name: in_memory.get(name, getattr(config.data, name) or None) for name in ("train", "valid", "test")
        }
        if locations["train"] is None:
            raise UserError("No training data is set. Name it with --data, or with data.train in the config.")
        train = train or open_rows(locations["train"], config)
        valid, test = (
            None if locations[name] is None else open_rows(locations[name], config, train) for name in ("valid", "test")
        )
        return Inputs(train, valid, test)

    def files(self) -> dict[str, list[Any]]:
        """Name, rows and fingerprint of each file."""
        sources = {"train": self.train, "valid": self.valid, "test": self.test}
        return {
            name: [list(astuple(file)) for file in source.files] if source else [] for name, source in sources.items()
        }

    def digest(self) -> dict[str, str | None]:
        """Equal for two jobs that read the same content."""
        contents = {name: [file[1:] for file in files] for name, files in self.files().items()}
        return {name: checksum(json.dumps(content).encode()) if content else None for name, content in contents.items()}


def without_credentials(config: RunConfig) -> RunConfig:
    data = config.data
    locations = {split: list(map(redact, getattr(data, split))) for split in ("train", "valid", "test")}
    return config.replace(
        data=data.replace(**locations, joins=[join.replace(path=redact(join.path)) for join in data.joins])
    )
