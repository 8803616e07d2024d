"""A table's resolved options, in the form that the tables, the checkpoints and the bundles all read."""

from dataclasses import dataclass, replace

from jagline.configs.embedding import OptimizerName, Sharding, TableDtype


def _padded(dim: int) -> int:
    """Rounds `dim` up to a multiple of 4."""
    return -(-dim // 4) * 4


@dataclass(frozen=True)
class OptimizerSpec:
    name: OptimizerName = "adagrad"
    lr: float = 0.1
    eps: float = 1e-8
    beta1: float = 0.9
    beta2: float = 0.999
    initial_accumulator: float = 0.0

    def for_dim(self, dim: int) -> "OptimizerSpec":
        """Returns the settings to use for a table of this dimension.

        Row-wise Adagrad averages the squared gradient over a row's padding too, and the returned settings undo that
        exactly.
        """
        share = dim / _padded(dim)
        if self.name != "rowwise_adagrad" or share == 1:
            return self
        root = share**0.5
        return replace(
            self, lr=self.lr * root, eps=self.eps * root, initial_accumulator=self.initial_accumulator * share
        )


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
    dtype: TableDtype = "fp32"  # This is the weights' type. Optimizer state is always fp32.

    @property
    def width(self) -> int:
        """The values stored for each row. FBGEMM needs a multiple of 4, so any past `dim` are zero and never read."""
        return _padded(self.dim)

    @property
    def weight_bytes(self) -> int:
        return self.width * (2 if self.dtype == "fp16" else 4)

    @property
    def row_bytes(self) -> int:
        """The bytes of one row, with its optimizer state."""
        state_values = {"sgd": 0, "rowwise_adagrad": 1, "adagrad": self.width, "adam": 2 * self.width}
        return self.weight_bytes + 4 * state_values[self.optimizer.name]
