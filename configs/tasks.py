"""`tasks`: what to predict."""

from typing import Any, Literal

from pydantic import Field

from jagline.configs.section import Flag, Name, Section

LabelValue = bool | int | float | str


class TaskConfig(Section):
    label: Name | None = Field(None, description="The label column. The task's name when unset.")
    type: str | None = Field(
        None, description="`binary`, `regression`, `multiclass`, or your own as `module:Class`. Unset: by the label."
    )
    positive: LabelValue | list[LabelValue] | None = Field(None, description="binary: the values that mean positive.")
    negative: LabelValue | list[LabelValue] | None = Field(
        None, description="binary: the values that mean negative. If only `positive` is set, every other value does."
    )
    threshold: float | None = Field(None, description="binary: labels from this number up are positive.")
    soft: Flag | None = Field(None, description="binary: whether labels are probabilities, from 0 to 1.")
    missing: Literal["skip", "negative"] = Field("skip", description="binary: what a null label means. Others skip it.")
    negative_rate: float | None = Field(
        None, gt=0, le=1, description="binary: the share of negatives that sampling kept. Scores are corrected for it."
    )
    classes: list[LabelValue] | None = Field(
        None, min_length=2, description="multiclass: the classes, in the order of their scores. Unset: those met."
    )
    loss: str | None = Field(
        None,
        description="binary: `bce` or `focal`, in place of `train.loss`. regression: `squared`, `huber`, `poisson` or "
        "`tweedie`; unset, `tweedie` for a skewed label that is never negative, and otherwise `squared`. "
        "Either type: `softmax`, within `data.request`.",
    )
    scale: Literal["none", "standard", "log"] | None = Field(
        None, description="regression: the loss sees the label unchanged, standardised (the default), or its logarithm."
    )
    offset: float | None = Field(None, description="regression: subtracted from the label. Fitted when unset.")
    unit: float | None = Field(None, gt=0, description="regression: what the label is divided by. Fitted when unset.")
    huber_delta: float | None = Field(
        None, gt=0, description="huber: the error, in `unit`s, from which the loss is linear. 1 when unset."
    )
    tweedie_power: float | None = Field(None, gt=1, lt=2, description="tweedie: the variance's power. 1.5 when unset.")
    weight: float = Field(1.0, ge=0, description="This task's weight in the loss.")
    options: dict[str, Any] = Field({}, description="Free-form settings for your own task type.")
