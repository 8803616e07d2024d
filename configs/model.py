"""`model`: the dense head."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from jagline.configs.common.registry import class_name
from jagline.configs.section import Flag, Names, Section

Widths = list[Annotated[int, Field(ge=1)]]


class ModelConfig(Section):
    name: Annotated[str, BeforeValidator(class_name)] = Field(
        "gated", description="A built-in head, or your own as `module:Class`; in Python, the class itself too."
    )
    hidden: Widths = Field([256, 128], description="The widths of the MLP's layers.")
    dropout: float = Field(0.0, ge=0, lt=1, description="Dropout after each hidden layer.")
    batch_norm: Flag = Field(False, description="Batch norm after each hidden layer.")
    windows: Widths = Field(
        [1, 4, 16], description="Pooled sequences: the counts of newest events averaged, beside all."
    )
    gate_penalty: float | None = Field(None, ge=0, description="gated: the L1 penalty on gates. Unset: by data size.")
    cross_layers: int = Field(3, ge=1, description="dcnv2, dcnv3: the number of cross layers.")
    cross_rank: int | None = Field(None, ge=1, description="dcnv2: the rank of each cross layer. Unset: full.")
    bottom: Widths = Field([64], description="dlrm: the hidden widths of the MLP on dense values.")
    second_hidden: Widths | None = Field(None, description="finalmlp: the second stream's widths. Unset: `hidden`.")
    second_dropout: float | None = Field(None, ge=0, lt=1, description="finalmlp: its dropout. Unset: `dropout`.")
    first_context: Names = Field([], description="finalmlp: the fields that steer the first stream's gate.")
    second_context: Names = Field([], description="finalmlp: the fields that steer the second stream's gate.")
    gate_hidden: Widths = Field([64], description="finalmlp: the hidden widths of a gate that fields steer.")
    fusion_heads: int | None = Field(None, ge=1, description="finalmlp: bilinear heads. Unset: up to 4, as fit.")
    width: int = Field(
        64, ge=1, description="transformer, hyformer, rankmixer: a token's width. din: the activation unit's."
    )
    blocks: int = Field(2, ge=1, description="Heads with attention, rankmixer: the number of blocks.")
    attention_heads: int = Field(4, ge=1, description="transformer, hyformer: attention heads. Must divide `width`.")
    expansion: int = Field(
        4, ge=1, description="transformer, hyformer, rankmixer: feed-forward width over token width."
    )
    encoder: Literal["transformer", "swiglu"] = Field("transformer", description="hyformer: the sequence encoder.")
    field_tokens: int = Field(
        8, ge=1, description="hyformer: the tokens made of the features outside sequences. rankmixer: all."
    )
    queries: int = Field(2, ge=1, description="hyformer: query tokens per sequence.")
    experts: int = Field(4, ge=1, description="mmoe: the number of experts, each an MLP of `hidden`.")
    tower: Widths = Field([64], description="shared_bottom, mmoe: the hidden widths of each task's own MLP.")
    temperature: float | None = Field(
        None, ge=0, description="Retrieval: scores are cosines over this; with 0, dot products. 0.07 when unset."
    )
    options: dict[str, Any] = Field({}, description="Free-form settings for your own head.")
