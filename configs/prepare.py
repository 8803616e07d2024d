"""`prepare`: how ranking rows are made from a log. A ranker keeps this section, so that reranking can do the same."""

from pydantic import Field

from jagline.configs.section import Flag, Name, Names, Section
from jagline.configs.tasks import TaskConfig

FORMAT = 1


class PrepareConfig(Section):
    negatives: int | None = Field(None, ge=1, le=10_000, description="Negatives per event, without a label. Unset: 8.")
    history: int | None = Field(None, ge=1, description="The newest earlier events in each row. 50 when unset.")
    context: Names | None = Field(
        None, description="More columns of the log to learn from. They must be known before the item is chosen."
    )
    parts: int | None = Field(
        None, ge=1, le=1 << 20, description="Groups of users, each a file. Unset: one per 500,000 rows."
    )
    format: int | None = Field(None, ge=1, description="Written by `prepare`: the version of its rows.")
    user: Name | None = Field(None, description="Written by `prepare`: the log's user column.")
    item: Name | None = Field(None, description="Written by `prepare`: its item column.")
    time: Name | None = Field(None, description="Written by `prepare`: its time column.")
    timestamps: Flag | None = Field(None, description="Written by `prepare`: whether that held timestamps.")
    clock_rate: int | None = Field(
        None, ge=1, description="Written by `prepare`: the ticks in a second, if the times were Unix times."
    )
    task: TaskConfig | None = Field(None, description="Written by `prepare`: how the label was read for its rates.")
