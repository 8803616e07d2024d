"""The section `embedding`: the tables, their optimizers and their sharding."""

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
    name: OptimizerName | None = Field(
        None, description="The optimizer of the embedding tables. When unset it is `adagrad`."
    )
    lr: float | None = Field(
        None,
        ge=0,
        description="The tables' learning rate, where 0 freezes a table. When unset, it is chosen to suit the "
        "optimizer.",
    )
    eps: float | None = Field(
        None, gt=0, description="The constant that Adagrad and Adam add to their denominator. When unset it is 1e-8."
    )
    beta1: float | None = Field(
        None, ge=0, lt=1, description="Adam's decay rate for the mean of the gradients. When unset it is 0.9."
    )
    beta2: float | None = Field(
        None, ge=0, lt=1, description="Adam's decay rate for the mean of the squared gradients. When unset it is 0.999."
    )
    initial_accumulator: float | None = Field(
        None, ge=0, description="The value at which Adagrad's sum of squared gradients starts. When unset it is 0."
    )


class TableConfig(Section):
    dim: int | None = Field(
        None,
        ge=1,
        le=2048,
        description="The length of each embedding. When unset, it is chosen from the size of the data.",
    )
    dtype: TableDtype | None = Field(
        None,
        description="The precision of the weights. `fp16` halves their memory, except in a data-parallel table. When "
        "unset it is `fp32`.",
    )
    encoding: Encoding | None = Field(
        None,
        description="How an ID is mapped to its row. When unset it is `vocabulary`, or `hash` if there are very many "
        "IDs.",
    )
    size: int | None = Field(
        None,
        ge=1,
        description="The rows of a `hash` or `identity` table, or the most rows of a `vocabulary` or `dynamic` one. "
        "When unset, it is inferred.",
    )
    min_count: int | None = Field(
        None,
        ge=1,
        description="In a `vocabulary` table, IDs that occur less often than this share the row for unseen IDs.",
    )
    unseen_rate: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="In a `vocabulary` table with hardly any rare IDs, the share of training rows that use the row "
        "for unseen IDs, so that it is trained. When unset it is 0.005.",
    )
    out_of_range: Literal["count", "fail"] | None = Field(
        None,
        description="Whether an ID that is out of range is counted and treated as missing, or stops the job. When "
        "unset it is `count`.",
    )
    hash_rounds: int | None = Field(
        None,
        ge=1,
        le=16,
        description="In a `hash` table, each ID is hashed this many times, into separate stacks of `size` rows, and "
        "its rows are summed. When unset it is 1.",
    )
    admit_probability: float | None = Field(
        None,
        ge=0,
        le=1,
        description="In a `dynamic` table, the chance that a lookup gives a new ID a row. When unset it is 1.",
    )
    weight_bound: float | None = Field(
        None,
        gt=0,
        description="In a `dynamic` table, the weights are clamped to plus or minus this value after each update.",
    )
    init_range: list[float] | None = Field(
        None,
        min_length=2,
        max_length=2,
        description="The range from which the initial weights are drawn uniformly. When unset it is [-0.01, 0.01].",
    )
    l2: float | None = Field(
        None,
        ge=0,
        description="The strength of an L2 penalty: the loss gains `l2 / 2` times the sum of the squared embeddings.",
    )
    l2_scope: Literal["batch", "table"] | None = Field(
        None,
        description="What `l2` penalises: the embeddings that the batch looks up, or the whole table, which is then "
        "data-parallel. When unset it is `batch`.",
    )
    reinitialize: Flag | None = Field(
        None, description="Whether the table's rows and their optimizer state are reset after each epoch."
    )
    sharding: Sharding | None = Field(
        None,
        description="How the table is divided among the ranks. When unset it is `auto`, which lets the planner choose.",
    )
    optimizer: TableOptimizerConfig = TableOptimizerConfig()


class OptimizerOptions(TableOptimizerConfig):
    """One table's optimizer settings, with their defaults filled in."""

    name: OptimizerName = "adagrad"
    eps: float = 1e-8
    beta1: float = 0.9
    beta2: float = 0.999
    initial_accumulator: float = 0.0


class TableOptions(TableConfig):
    """One table's settings, with their defaults filled in. Those that are inferred may still be unset."""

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
    tables: dict[Name, TableConfig] = Field(
        {}, description="Settings for single tables, by table name or pattern. Each entry takes any of the keys above."
    )
    budget: Bytes = Field(
        2 << 30,
        ge=1,
        description="The bytes that tables of inferred size may take, with their optimizer state. If they need more, "
        "the largest are hashed into fewer rows.",
    )
    gpu_memory: Bytes | None = Field(
        None,
        ge=1,
        description="The most memory of each GPU that the sharding planner may count on. When unset, it is all that "
        "is free.",
    )
    reinitialize_above: int | None = Field(
        None,
        ge=0,
        description="Every table with more rows than this is reset after each epoch, as with `reinitialize`.",
    )
    cpu_update: Literal["vectorized", "fbgemm"] = Field(
        "vectorized",
        description="The code that updates table rows on a CPU: jagline's own faster routine, or FBGEMM's fused "
        "backward pass.",
    )
    all_to_all: Literal["fp32", "fp16"] = Field(
        "fp32", description="The precision in which embeddings are sent between ranks."
    )

    def replace(self, **changes: Any) -> Self:
        changed = super().replace(**changes)
        # The copy must not keep the patterns that were cached for the old `tables`.
        vars(changed).pop("_patterns", None)
        return changed

    @cached_property
    def _patterns(self) -> Patterns:
        return Patterns(self.tables)

    def table(self, name: str) -> TableOptions:
        """Returns one table's options: the defaults, then `embedding.*`, then the matching entries of `tables`."""
        options = _DEFAULTS.overlay(self)
        for pattern in self._patterns.matching(name):
            options = options.overlay(self.tables[pattern])
        if options.optimizer.lr is None:
            lr = DEFAULT_LEARNING_RATES[options.optimizer.name]
            options = options.replace(optimizer=options.optimizer.replace(lr=lr))
        return options
