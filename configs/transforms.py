"""The section `transforms`: columns that are computed from other columns."""

from typing import Any

from pydantic import Field

from jagline.configs.data import FeatureConfig
from jagline.configs.section import Flag, Name, Names, Section


class TransformConfig(Section):
    type: str = Field(
        description="What is computed: `cross`, `count`, `label_rate`, `difference`, `ratio`, `contains`, or your own "
        "transform as `module:Class`."
    )
    of: Names = Field(
        description="The columns that the transform reads. A transform that learns nothing from the training rows may "
        "also read other transforms."
    )
    task: Name | None = Field(
        None, description="For `label_rate`, the task whose label is averaged. When unset, it is the first task."
    )
    smoothing: float | None = Field(
        None,
        gt=0,
        description="For `label_rate`, each key starts as if it had this many rows at the overall rate. When unset it "
        "is 8.",
    )
    size: int | None = Field(
        None,
        ge=1,
        description="For `count` and `label_rate`, the most tallies that are kept. When unset, it is as many as fit "
        "into the transform's share of `data.transform_budget`.",
    )
    times: Flag | None = Field(
        None,
        description="For `difference`, whether the columns hold times, in which case the result is in seconds. When "
        "unset, that is inferred.",
    )
    options: dict[str, Any] | None = Field(None, description="Free-form settings for a transform of your own.")
    feature: FeatureConfig = FeatureConfig()
