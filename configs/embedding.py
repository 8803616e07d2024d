"""`embedding`: the tables, their optimizers and their sharding."""

from functools import cached_property
from typing import Any, Literal, Self

from pydantic import Field

from jagline.configs.section import Bytes, Flag, Name, Patterns, Section

OptimizerName = Literal["sgd", "adagrad", "rowwise_adagrad", "adam"]
Sharding = Literal["auto", "table_wise", "row_wise", "column_wise", "data_parallel"]
Encoding = Literal["vocabulary", "hash", "identity", "dynamic"]
TableDtype = Literal["fp32", "fp16"]

DEFAULT_DIM = 16
DEFAULT_LEARNING_RATES = {"sgd": 1.0, "adagrad": 0.1, "rowwise_adagrad": 0.1, "adam": 0.003}


class TableOptimizerConfig(Section):
    name: OptimizerName | None = Field(None, description="The tables' optimizer. `adagrad` when unset.")
    lr: float | None = Field(None, ge=0, description="Its learning rate; 0 freezes a table. Unset: one that suits it.")
    eps: float | None = Field(None, gt=0, description="Added to the denominator of Adagrad and Adam. 1e-8 when unset.")
    beta1: float | None = Field(None, ge=0, lt=1, description="Adam's first decay. 0.9 when unset.")
    beta2: float | None = Field(None, ge=0, lt=1, description="Adam's second decay. 0.999 when unset.")
    initial_accumulator: float | None = Field(
        None, ge=0, description="Adagrad's starting sum of squares. 0 when unset."
    )


class TableConfig(Section):
    dim: int | None = Field(None, ge=1, le=2048, description="Values per row. Chosen from the data's size when unset.")
    dtype: TableDtype | None = Field(
        None, description="`fp16` halves the weights' memory, except a data-parallel table's. `fp32` when unset."
    )
    encoding: Encoding | None = Field(
        None, description="How an ID finds its row. Unset: `vocabulary`, or `hash` for very many IDs."
    )
    size: int | None = Field(
        None, ge=1, description="Rows (hash, identity), or the most rows (vocabulary, dynamic). Inferred when unset."
    )
    min_count: int | None = Field(None, ge=1, description="vocabulary: rarer IDs share the row for unseen values.")
    unseen_rate: float | None = Field(
        None, ge=0, lt=1, description="vocabulary: the share of rows that train the unseen row when no ID is rare."
    )
    out_of_range: Literal["count", "fail"] | None = Field(
        None, description="An ID out of range is counted and treated as missing (the default), or stops the job."
    )
    hash_rounds: int | None = Field(None, ge=1, le=16, description="hash: sum one row from each of this many stacks.")
    admit_probability: float | None = Field(
        None, ge=0, le=1, description="dynamic: the chance that a lookup gives an unseen ID a row. 1 when unset."
    )
    weight_bound: float | None = Field(None, gt=0, description="dynamic: clamp weights to this after each update.")
    init_range: list[float] | None = Field(
        None, min_length=2, max_length=2, description="Rows start uniform in this range. [-0.01, 0.01] when unset."
    )
    l2: float | None = Field(None, ge=0, description="Adds `l2 / 2` times the squared embeddings to the loss.")
    l2_scope: Literal["batch", "table"] | None = Field(
        None,
        description="Penalise the vectors that each row looks up (the default), or the whole, data-parallel, table.",
    )
    reinitialize: Flag | None = Field(None, description="Reset the rows and their optimizer state after each epoch.")
    sharding: Sharding | None = Field(None, description="How the table is laid over the ranks. `auto` when unset.")
    optimizer: TableOptimizerConfig = TableOptimizerConfig()


class OptimizerOptions(TableOptimizerConfig):
    name: OptimizerName = "adagrad"
    eps: float = 1e-8
    beta1: float = 0.9
    beta2: float = 0.999
    initial_accumulator: float = 0.0


class TableOptions(TableConfig):
    """One table's settings with their defaults. Those that schema inference fills may still be unset."""

    dim: int = DEFAULT_DIM
    dtype: TableDtype = "fp32"
    unseen_rate: float = 0.005
    out_of_range: Literal["count", "fail"] = "count"
    hash_rounds: int = 1
    admit_probability: float = 1.0
    init_range: list[float] = Field([-0.01, 0.01])
    l2: float = 0.0
    l2_scope: Literal["batch", "table"] = "batch"
    reinitialize: bool = False
    sharding: Sharding = "auto"
    optimizer: OptimizerOptions = OptimizerOptions.model_construct()


_DEFAULTS = TableOptions.model_construct()


class EmbeddingConfig(TableConfig):
    tables: dict[Name, TableConfig] = Field({}, description="Any of the keys above, per table name or pattern.")
    budget: Bytes = Field(
        2 << 30,
        ge=1,
        description="Bytes of weights and optimizer state that tables of inferred size are hashed down to.",
    )
    gpu_memory: Bytes | None = Field(
        None, ge=1, description="The most memory of each GPU that the planner counts on. Unset: all that is free."
    )
    reinitialize_above: int | None = Field(None, ge=0, description="`reinitialize` every table with more rows.")
    cpu_update: Literal["vectorized", "fbgemm"] = Field(
        "vectorized", description="Who updates rows on a CPU: jagline's faster routine, or FBGEMM's fused backward."
    )
    all_to_all: Literal["fp32", "fp16"] = Field("fp32", description="The precision of embeddings between ranks.")

    def replace(self, **changes: Any) -> Self:
        changed = super().replace(**changes)
        vars(changed).pop("_patterns", None)
        return changed

    @cached_property
    def _patterns(self) -> Patterns:
        return Patterns(self.tables)

    def table(self, name: str) -> TableOptions:
        """One table's options: the defaults, then `embedding.*`, then the entries of `tables` that match."""
        options = _DEFAULTS.overlay(self)
        for pattern in self._patterns.matching(name):
            options = options.overlay(self.tables[pattern])
        if options.optimizer.lr is None:
            lr = DEFAULT_LEARNING_RATES[options.optimizer.name]
            options = options.replace(optimizer=options.optimizer.replace(lr=lr))
        return options
