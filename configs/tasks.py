"""The section `tasks`: what the model predicts."""

from typing import Any, Literal

from pydantic import Field

from jagline.configs.section import Flag, Name, Section

LabelValue = bool | int | float | str


class TaskConfig(Section):
    label: Name | None = Field(None, description="The label column. When unset, it has the task's name.")
    type: str | None = Field(
        None,
        description="The kind of task: `binary`, `regression`, `multiclass`, or your own as `module:Class`. When "
        "unset, it is inferred from the label.",
    )
    positive: LabelValue | list[LabelValue] | None = Field(
        None, description="For `binary`, the label values that mean positive."
    )
    negative: LabelValue | list[LabelValue] | None = Field(
        None,
        description="For `binary`, the label values that mean negative. If only `positive` is set, every other value "
        "does.",
    )
    threshold: float | None = Field(None, description="For `binary`, labels from this number up are positive.")
    soft: Flag | None = Field(None, description="For `binary`, whether the labels are probabilities between 0 and 1.")
    missing: Literal["skip", "negative"] = Field(
        "skip",
        description="For `binary`, whether a row with a null label is skipped or counts as negative. Other types skip "
        "it.",
    )
    negative_rate: float | None = Field(
        None,
        gt=0,
        le=1,
        description="For `binary`, the share of the negative rows that was kept when the data was sampled. Scores are "
        "corrected for it.",
    )
    classes: list[LabelValue] | None = Field(
        None,
        min_length=2,
        description="For `multiclass`, the classes in the order of their scores. When unset, they are those in the "
        "data.",
    )
    loss: str | None = Field(
        None,
        description="The task's loss. For `binary` it is `bce` or `focal`, and replaces `train.loss`. For "
        "`regression` it is `squared`, `huber`, `poisson` or `tweedie`; when unset, it is `tweedie` for a skewed "
        "label that is never negative, and otherwise `squared`. Both types also take `softmax`, over the rows of each "
        "`data.request`.",
    )
    scale: Literal["none", "standard", "log"] | None = Field(
        None,
        description="For `regression`, whether the loss sees the label unchanged, standardised, or as its "
        "standardised logarithm. When unset it is `standard`.",
    )
    offset: float | None = Field(
        None, description="For `regression`, the value that is subtracted from the label. When unset, it is fitted."
    )
    unit: float | None = Field(
        None, gt=0, description="For `regression`, the value by which the label is divided. When unset, it is fitted."
    )
    huber_delta: float | None = Field(
        None,
        gt=0,
        description="In the `huber` loss, the error, in multiples of `unit`, beyond which the loss is linear. When "
        "unset it is 1.",
    )
    tweedie_power: float | None = Field(
        None,
        gt=1,
        lt=2,
        description="In the `tweedie` loss, the power of the mean to which the variance is proportional. When unset "
        "it is 1.5.",
    )
    weight: float = Field(1.0, ge=0, description="This task's weight in the total loss.")
    options: dict[str, Any] = Field({}, description="Free-form settings for a task type of your own.")
