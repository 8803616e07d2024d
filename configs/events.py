"""The section `events`, for training a recommender on a raw log of (user, item, time)."""

from typing import Literal

from pydantic import Field

from jagline.configs.section import Bytes, Flag, Name, Names, Section


class EventsConfig(Section):
    user: Name | None = Field(
        None, description="The log's user column (`--user`). Setting it makes `data.train` a log of events."
    )
    item: Name | None = Field(None, description="The log's item column (`--item`).")
    time: Name | None = Field(
        None,
        description="The log's time column (`--time`), which may hold times or any numbers that give the order. "
        "Without it, the events have no order.",
    )
    type: Name | None = Field(
        None, description="The log's column of event types, such as view and purchase (`--type`)."
    )
    target: Names | None = Field(
        None,
        description="The event types that are predicted and measured (`--target`). Events of every type count as "
        "history.",
    )
    weight: Name | None = Field(
        None, description="The log's column of event weights, such as ratings, quantities or watch time (`--weight`)."
    )
    sources: Names | None = Field(
        None,
        description="The candidate sources that join the neural head in a pipeline, under a ranker. `auto` chooses "
        "them from the log. With `[]`, the model that `model.name` names is used alone.",
    )
    items: Names | None = Field(
        None,
        description="Where the table of item attributes and vectors is (`--items`). It must have the log's item "
        "column.",
    )
    user_features: Names | None = Field(
        None,
        description="The log's columns that describe the user. When unset, `two_tower` takes those that are constant "
        "for each user.",
    )
    max_length: int | None = Field(
        None,
        ge=1,
        le=1 << 16,
        description="How many of a user's newest events the head reads.",
    )
    negatives: int | None = Field(
        None, ge=0, le=1 << 20, description="How many negative items each rank draws uniformly in each step."
    )
    in_batch_negatives: int | None = Field(
        None, ge=0, le=1 << 20, description="How many negative items each rank draws from its own targets in each step."
    )
    exclude_seen: Flag | None = Field(
        None,
        description="Whether lists leave out the items that the user has already had, both in validation and "
        "afterwards. When unset they do, unless at least 2% of the log's target events are repeats.",
    )
    same_time: Literal["basket", "hash"] | None = Field(
        None,
        description="How a user's events with the same time are treated. With `basket` they are held out together, "
        "and read in the order of their item IDs. With `hash` each stands alone, in the order of a hash, as in older "
        "models that were stored without this key.",
    )
    valid_users: int | None = Field(None, ge=1, description="The most users, roughly, on whom the model is validated.")
    memory: Bytes | None = Field(
        None,
        ge=32 << 20,
        description="The bytes that each rank may use to sort the log, and to fit a candidate source. When unset it "
        "is 1 GiB.",
    )

    @property
    def enabled(self) -> bool:
        """Whether the training data is a log of events."""
        return any(name is not None for name in (self.user, self.item, self.time))
