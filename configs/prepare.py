"""The section `prepare`: how ranking rows are made from a log.

A ranker stores this section, so that reranking can make its rows in the same way.
"""

from pydantic import Field

from jagline.configs.section import Flag, Name, Names, Section
from jagline.configs.tasks import TaskConfig

FORMAT = 1


class PrepareConfig(Section):
    negatives: int | None = Field(
        None,
        ge=1,
        le=10_000,
        description="How many negative items are drawn for each event of a log that has no label. When unset it is 8.",
    )
    history: int | None = Field(
        None, ge=1, description="How many of the user's newest earlier events each row holds. When unset it is 50."
    )
    context: Names | None = Field(
        None, description="More columns of the log to learn from. Their values must be known before the item is chosen."
    )
    parts: int | None = Field(
        None,
        ge=1,
        le=1 << 20,
        description="How many groups the users are divided into, each with its own files. When unset, there is one "
        "for every 500,000 rows.",
    )
    format: int | None = Field(None, ge=1, description="The version of the rows' format. `prepare` writes it.")
    user: Name | None = Field(None, description="The log's user column. `prepare` writes it.")
    item: Name | None = Field(None, description="The log's item column. `prepare` writes it.")
    time: Name | None = Field(None, description="The log's time column. `prepare` writes it.")
    timestamps: Flag | None = Field(
        None, description="Whether the time column held timestamps, and not plain numbers. `prepare` writes it."
    )
    clock_rate: int | None = Field(
        None, ge=1, description="The ticks in a second, if the times were Unix times. `prepare` writes it."
    )
    task: TaskConfig | None = Field(
        None, description="How the label was read when its rates were computed. `prepare` writes it."
    )
