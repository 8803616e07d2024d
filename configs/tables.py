"""A table's settled options, as the tables, the checkpoints and the bundles all read them."""

from dataclasses import dataclass

from jagline.configs.embedding import OptimizerName, Sharding


@dataclass(frozen=True)
class OptimizerSpec:
    name: OptimizerName = "adagrad"
    lr: float = 0.02
    eps: float = 1e-8
    beta1: float = 0.9
    beta2: float = 0.999
    initial_accumulator: float = 0.0


@dataclass(frozen=True)
class TableSpec:
    name: str
    rows: int  # for a dynamic table, its capacity over all ranks
    dim: int
    optimizer: OptimizerSpec = OptimizerSpec()
    sharding: Sharding = "auto"
    init_range: tuple[float, float] = (-0.01, 0.01)
    l2: float = 0.0
    l2_whole_table: bool = False
    reinitialize: bool = False
    dynamic: bool = False
    admit_probability: float = 1.0
    weight_bound: float | None = None

    @property
    def width(self) -> int:
        """Stored values per row. FBGEMM needs a multiple of 4; the values past `dim` are zero and never read."""
        return -(-self.dim // 4) * 4

    @property
    def row_bytes(self) -> int:
        """One row with its optimizer state."""
        state = {"sgd": 0, "rowwise_adagrad": 1, "adagrad": self.width, "adam": 2 * self.width}
        return 4 * (self.width + state[self.optimizer.name])
