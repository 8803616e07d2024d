"""`publish`: a base bundle and deltas, written while training."""

from typing import Literal

from pydantic import Field

from jagline.configs.section import Flag, Section

TableDtype = Literal["fp32", "fp16", "int8"]


class PublishConfig(Section):
    to: str | None = Field(None, description="The folder that receives a base bundle and then deltas.")
    every_steps: int = Field(1000, ge=1, description="Steps between deltas.")
    dtype: TableDtype = Field("fp32", description="How the published tables are stored.")
    hold_back: Flag = Field(
        True,
        description="With validation rows, whether a model that is clearly worse than the served one is held back.",
    )
    deltas_per_base: int = Field(
        100, ge=0, description="A new base follows this many deltas. The last two bases are kept, with their deltas."
    )
