"""What the encoders learned from the training rows, and its stored form."""

import json
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import safetensors.numpy

from jagline.batches.encode.keys import HASH_VERSION
from jagline.batches.encode.vocabulary import Vocabulary
from jagline.configs.common.versions import check_format

FORMAT = 1
# Under these names, `Statistics.arrays` holds each table's IDs that are still too rare for a row, so that a warm start
# can go on counting them.
RARE_KEYS = "rare_keys"
RARE_COUNTS = "rare_counts"


@dataclass
class Statistics:
    """Everything that the encoders learned from the training rows.

    Attributes:
        vocabularies: The vocabulary of each table that has one.
        complete: The tables whose vocabulary holds nearly every ID, so that rare IDs hardly train the
            out-of-vocabulary row.
        arrays: What the features and transforms fitted, by the array's name and then by column. For example,
            `arrays["edges"]["price"]` holds the bucket edges of the column `price`.
        distinct: The number of distinct IDs that each table saw, if they were counted.
    """

    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)
    complete: list[str] = field(default_factory=list)
    arrays: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    distinct: dict[str, int] = field(default_factory=dict)

    def vocabulary_rows(self) -> dict[str, int]:
        return {table: vocabulary.rows for table, vocabulary in self.vocabularies.items()}

    def for_scoring(self) -> Self:
        """Returns these statistics without the counts of rare IDs, which only a warm start needs."""
        kept = {name: by_column for name, by_column in self.arrays.items() if name not in (RARE_KEYS, RARE_COUNTS)}
        return replace(self, arrays=kept)

    def to_bytes(self) -> bytes:
        """Returns the content of one safetensors file."""
        header = {
            "format": FORMAT,
            "hash": HASH_VERSION,
            "complete": self.complete,
            "distinct": self.distinct,
            "positive_rates": {},  # unused, but part of format 1
        }
        arrays = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
        arrays |= {f"vocabulary/{table}": vocabulary.keys for table, vocabulary in self.vocabularies.items()}
        for name, by_column in self.arrays.items():
            if not name.isidentifier() or name == "vocabulary":
                raise ValueError(f"{name!r} cannot name a feature's fitted array. Use another identifier.")
            arrays |= {f"{name}/{column}": values for column, values in by_column.items()}
        return safetensors.numpy.save({name: np.ascontiguousarray(values) for name, values in arrays.items()})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        arrays = safetensors.numpy.load(content)
        header = json.loads(arrays.pop("header").tobytes())
        check_format(header["format"], FORMAT, "The file of encoders")
        check_format(header["hash"], HASH_VERSION, "The file of encoders")
        groups: dict[str, dict[str, np.ndarray]] = {}
        for name, values in sorted(arrays.items()):
            group, _, key = name.partition("/")
            groups.setdefault(group, {})[key] = values
        return cls(
            {table: Vocabulary(keys) for table, keys in groups.pop("vocabulary", {}).items()},
            header["complete"],
            groups,
            header["distinct"],
        )
