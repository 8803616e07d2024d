"""Settings for how table rows start, and how far they may move."""

import math
from dataclasses import dataclass

from jagline.configs.common.errors import UserError


@dataclass
class EmbeddingConfig:
    """How training treats the rows of the tables.

    Attributes:
        emb_initialization: The range from which a new row's weights are drawn uniformly.
        admit_probability: The chance that a new ID gets a row, each time that a batch has it.
        weight_bound: Weights are clamped to plus or minus this. 0 or less turns clamping off.
    """

    emb_initialization: tuple[float, float] = (-0.01, 0.01)
    admit_probability: float = 1.0
    weight_bound: float = 10

    def __post_init__(self) -> None:
        bounds = self.emb_initialization
        if len(bounds) != 2 or not -math.inf < bounds[0] <= bounds[1] < math.inf:
            raise UserError(f"emb_initialization is {bounds}. Give two finite numbers, the lower one first.")
        if not 0 <= self.admit_probability <= 1:
            raise UserError(f"admit_probability is {self.admit_probability}. Give a number from 0 to 1.")


def get_default_embedding_config() -> EmbeddingConfig:
    """Returns an `EmbeddingConfig` with the default values."""
    return EmbeddingConfig()
