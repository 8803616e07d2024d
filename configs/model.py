"""The section `model`, which describes the dense head."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from jagline.configs.common.registry import class_name
from jagline.configs.section import Flag, Names, Section

Widths = list[Annotated[int, Field(ge=1)]]


class ModelConfig(Section):
    """The `model` section of a config. Every head gets it in its constructor, and reads the keys that it needs.

    The config reference describes each key. A head of your own may read any of them, and finds its own settings in
    `options`.

    Example:
        ```python
        from jagline.configs import ModelConfig

        config = ModelConfig(name="my_heads:Net", hidden=[64, 32], options={"slope": 0.2})
        assert config.options.get("slope", 0.1) == 0.2
        ```
    """

    name: Annotated[str, BeforeValidator(class_name)] = Field(
        "gated",
        description="The head: a built-in one, or your own as `module:Class`. In Python it may also be the class "
        "itself. For a log it may name a candidate source too.",
    )
    hidden: Widths = Field([256, 128], description="The widths of the MLP's hidden layers.")
    dropout: float = Field(
        0.0, ge=0, lt=1, description="The dropout rate after each hidden layer, and within attention blocks."
    )
    batch_norm: Flag = Field(False, description="Whether each hidden layer has batch normalisation.")
    windows: Widths = Field(
        [1, 4, 16],
        description="A head that pools a sequence takes the mean of all its events, and of its newest N for each N "
        "listed here.",
    )
    gate_penalty: float | None = Field(
        None,
        ge=0,
        description="For `gated`, the L1 penalty on the gates. When unset, it is chosen from the size of the data.",
    )
    cross_layers: int = Field(3, ge=1, description="For `dcnv2` and `dcnv3`, the number of cross layers.")
    cross_rank: int | None = Field(
        None, ge=1, description="For `dcnv2`, the rank of each cross layer. When unset, the layers have full rank."
    )
    bottom: Widths = Field([64], description="For `dlrm`, the hidden widths of the MLP that reads the dense inputs.")
    second_hidden: Widths | None = Field(
        None,
        description="For `finalmlp`, the hidden widths of the second stream. When unset, they are those of `hidden`.",
    )
    second_dropout: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="For `finalmlp`, the dropout rate of the second stream. When unset, it is that of `dropout`.",
    )
    first_context: Names = Field(
        [], description="For `finalmlp`, the fields from which the first stream's gate is computed."
    )
    second_context: Names = Field(
        [], description="For `finalmlp`, the fields from which the second stream's gate is computed."
    )
    gate_hidden: Widths = Field(
        [64], description="For `finalmlp`, the hidden widths of a gate that is computed from fields."
    )
    fusion_heads: int | None = Field(
        None,
        ge=1,
        description="For `finalmlp`, the number of heads in the bilinear fusion. When unset it is 4, 2 or 1: the "
        "largest that divides the widths of both streams.",
    )
    width: int = Field(
        64,
        ge=1,
        description="For `transformer`, `hyformer` and `rankmixer`, the width of a token. For `din`, the width of the "
        "activation unit.",
    )
    blocks: int = Field(
        2, ge=1, description="For `rankmixer` and the heads that have attention blocks, the number of blocks."
    )
    attention_heads: int = Field(
        4,
        ge=1,
        description="The number of attention heads in each block. It must divide `width` or, for a log, "
        "`embedding.dim`.",
    )
    expansion: int = Field(
        4, ge=1, description="The width of a block's feed-forward layer, as a multiple of the width of a token."
    )
    encoder: Literal["transformer", "swiglu"] = Field(
        "transformer", description="For `hyformer`, the kind of layer that encodes each sequence."
    )
    field_tokens: int = Field(
        8,
        ge=1,
        description="For `hyformer`, how many tokens are made from the features outside sequences. For `rankmixer`, "
        "the number of all tokens.",
    )
    queries: int = Field(2, ge=1, description="For `hyformer`, the number of query tokens for each sequence.")
    experts: int = Field(
        4, ge=1, description="For `mmoe`, the number of experts, each of which is an MLP with the widths of `hidden`."
    )
    tower: Widths = Field([64], description="For `shared_bottom` and `mmoe`, the hidden widths of each task's own MLP.")
    temperature: float | None = Field(
        None,
        ge=0,
        description="For a log, a score is the cosine of two vectors divided by this value. With 0 it is their dot "
        "product.",
    )
    options: dict[str, Any] = Field(
        {}, description="Free-form settings for a head of your own, or the options of candidate sources."
    )
