"""The section `publish`: a base bundle and deltas, which are written while the model trains."""

from typing import Literal

from pydantic import Field

from jagline.configs.section import Flag, Section

TableDtype = Literal["fp32", "fp16", "int8"]


class PublishConfig(Section):
    to: str | None = Field(
        None, description="The folder to which training publishes a base bundle, and then deltas to it."
    )
    every_steps: int = Field(1000, ge=1, description="A delta is published after every this many steps.")
    dtype: TableDtype = Field("fp32", description="The precision in which the published tables are stored.")
    hold_back: Flag = Field(
        True,
        description="Whether a model that is clearly worse than the served one is left unpublished. This needs "
        "validation rows.",
    )
    deltas_per_base: int = Field(
        100,
        ge=0,
        description="A new base is published after this many deltas. The last two bases are kept, with their deltas.",
    )
