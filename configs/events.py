"""`events`: the training data is a raw log of (user, item, time), and the model retrieves items."""

from typing import Literal

from pydantic import Field

from jagline.configs.section import Bytes, Flag, Name, Names, Section


class EventsConfig(Section):
    user: Name | None = Field(None, description="The log's user column (`--user`). With it, `data.train` is a log.")
    item: Name | None = Field(None, description="Its item column (`--item`).")
    time: Name | None = Field(
        None, description="Its time column (`--time`): times, or any numbers that give the order. Unset: no order."
    )
    type: Name | None = Field(None, description="Its column of event types, such as view and purchase (`--type`).")
    target: Names | None = Field(
        None, description="The types that are predicted and measured (`--target`). All types are history."
    )
    weight: Name | None = Field(None, description="Its column of ratings, quantities or watch time (`--weight`).")
    sources: Names | None = Field(
        None,
        description="The counted sources that join the head under a ranker. `auto` chooses them from the log, and is "
        "the default unless `model.name` is set. `[]`: that model alone.",
    )
    items: Names | None = Field(
        None, description="A table of item attributes and vectors, with the item column (`--items`)."
    )
    user_features: Names | None = Field(
        None, description="Columns of the log that describe the user. Unset: for two_tower, those fixed for each user."
    )
    max_length: int | None = Field(
        None,
        ge=1,
        le=1 << 16,
        description="The newest events that the head reads. Unset: 50, or 100 for long histories.",
    )
    negatives: int | None = Field(
        None, ge=0, le=1 << 20, description="Uniform negatives per rank and step. 512 when unset."
    )
    in_batch_negatives: int | None = Field(
        None, ge=0, le=1 << 20, description="Negatives drawn from the rank's own targets of the step. 128 when unset."
    )
    exclude_seen: Flag | None = Field(
        None,
        description="Whether lists leave out what the user has had, in validation and after it. Unset: unless at least "
        "2% of the log's target events are repeats.",
    )
    same_time: Literal["basket", "hash"] | None = Field(
        None,
        description="A user's events of one time. `basket` (when unset): held out together, and read in the order of "
        "their item IDs. `hash`: each on its own, in the order of a hash, as in models stored without this key.",
    )
    valid_users: int | None = Field(
        None, ge=1, description="About the most users who validate. Unset: 50,000, or 10,000 for a pipeline."
    )
    memory: Bytes | None = Field(
        None, ge=32 << 20, description="What each rank may use to sort the log, and to fit a source. 1 GiB when unset."
    )

    @property
    def enabled(self) -> bool:
        return any(name is not None for name in (self.user, self.item, self.time))
