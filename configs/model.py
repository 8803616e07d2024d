"""`model`: the dense head."""

from typing import Annotated, Any

from pydantic import Field

from jagline.configs.section import Flag, Section

Widths = list[Annotated[int, Field(ge=1)]]


class ModelConfig(Section):
    name: str = Field("gated", description="A built-in head, or your own as `module:Class`.")
    hidden: Widths = Field([256, 128], description="The widths of the MLP's layers.")
    dropout: float = Field(0.0, ge=0, lt=1, description="Dropout after each hidden layer.")
    batch_norm: Flag = Field(False, description="Batch norm after each hidden layer.")
    windows: Widths = Field([1, 4, 16], description="Pooled sequences: the counts of newest events averaged, beside all.")
    gate_penalty: float | None = Field(None, ge=0, description="gated: the L1 penalty on gates. Unset: by data size.")
    options: dict[str, Any] = Field({}, description="Free-form settings for your own head.")
