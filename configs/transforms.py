"""`transforms`: columns that are computed from other columns."""

from typing import Any

from pydantic import Field

from jagline.configs.data import FeatureConfig
from jagline.configs.section import Flag, Name, Names, Section


class TransformConfig(Section):
    type: str = Field(
        description="`cross`, `count`, `label_rate`, `difference`, `ratio`, `contains`, or your own as `module:Class`."
    )
    of: Names = Field(description="The columns that it reads. One that learns nothing may read other transforms too.")
    task: Name | None = Field(None, description="label_rate: whose label. The first task's when unset.")
    smoothing: float | None = Field(
        None, gt=0, description="label_rate: how many rows of the overall rate each key starts with. 8 when unset."
    )
    size: int | None = Field(
        None, ge=1, description="count, label_rate: the most tallies kept. Unset: its share of `data.transform_budget`."
    )
    times: Flag | None = Field(None, description="difference: whether the columns are times, and it is in seconds.")
    options: dict[str, Any] | None = Field(None, description="Free-form settings for your own transform.")
    feature: FeatureConfig = FeatureConfig()
