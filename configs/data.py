"""`data`, `features`, `sequences` and `tasks`: where the rows are and what their columns mean."""

from typing import Any, Literal

from pydantic import Field

from jagline.configs.contract import Contract
from jagline.configs.section import Bytes, Flag, Name, Names, Section
from jagline.configs.stream import JoinConfig, StreamConfig
from jagline.configs.text import TextConfig

Split = Literal["random", "tail", "time", "user", "group", "content", "last"]


KAFKA = "kafka://"
# By split, the key of its condition.
WHERE_KEYS = {"train": "where", "valid": "valid_where", "test": "test_where"}


class Pinned(Section):
    now: int | None = Field(
        default=None,
        description="Training writes this section. What `now()` is in `data.where`, in seconds since 1970.",
    )
    tables: dict[Name, dict[str, int]] = Field(default={}, description="The snapshot that the run reads, by table ID.")


class DataConfig(Section):
    train: Names = Field([], description="Training rows: files, folders, globs, URIs, a table or a stream (`--data`).")
    valid: Names = Field([], description="Validation rows (`--valid`). Split off the training rows when unset.")
    test: Names = Field([], description="Test rows, scored once with the best model (`--test`).")
    where: str | None = Field(
        None,
        description="A condition in SQL that keeps some rows of `data.train`, such as `day >= current_date - 30`. "
        "Given to `evaluate`, `predict` or `recommend`, it keeps some of theirs.",
    )
    valid_where: str | None = Field(None, description="The same for `data.valid`.")
    test_where: str | None = Field(None, description="The same for `data.test`.")
    label: Names = Field([], description="The label column (`--label`), or one per task. Shorthand for `tasks`.")
    weight: Name | None = Field(None, description="A column of sample weights for the loss.")
    group: Name | None = Field(None, description="The column, usually the user, that group AUC groups by.")
    request: Name | None = Field(
        None,
        description="The column that marks rows shown together, for the `softmax` loss. A split keeps them whole.",
    )
    time: Name | None = Field(None, description="The column with each row's time. Event times are relative to it.")
    ignore: Names = Field([], description="Columns or patterns that are never features.")
    infer: Flag = Field(True, description="Whether columns that `features` does not name become features too.")
    shuffle: Flag = Field(True, description="Whether training rows are shuffled, anew each epoch.")
    valid_ratio: float | None = Field(
        None, ge=0, lt=1, description="The share split off to validate. 0: none. Unset: 0.1, up to 2 million rows."
    )
    train_ratio: float = Field(
        1.0, gt=0, le=1, description="The leading share of the remaining row groups to train on."
    )
    split: Split | None = Field(
        None,
        description="Which rows validate: the newest by `data.time`, whole groups of `data.split_by` (`group`) or of "
        "`data.group` (`user`), those picked by a hash of their `content`, `random` ones, or the last row groups "
        "(`tail`); in a log, those of the latest `time`, or each user's `last` ones. Chosen from the data when unset.",
    )
    split_by: Names | None = Field(
        None, description="group, content, time: rows that agree in these columns stay on one side of the split."
    )
    split_after: int | None = Field(
        None, description="time: rows later than this, in seconds since 1970, validate. Unset: by `data.valid_ratio`."
    )
    split_inferred: Flag | None = Field(
        None, description="Whether inference chose the split, so that a warm start chooses anew for its own rows."
    )
    on_error: Literal["fail", "skip"] = Field(
        "fail", description="What an unreadable training row group, or a bad Kafka message, does."
    )
    window_rows: int | None = Field(None, ge=1, description="Rows per shuffle window. Sized from the rows when unset.")
    profile_rows: int = Field(20_000_000, ge=1, description="The most rows that inference reads, spread over the data.")
    prefetch: Bytes = Field(64 << 20, ge=1, description="Bytes of ready batches that each rank keeps queued.")
    cache: Bytes = Field(2 << 30, ge=0, description="Bytes of encoded rows that each rank keeps for later epochs.")
    transform_budget: Bytes = Field(
        256 << 20, ge=1, description="Bytes that all counts and label rates store, beyond which the rarest keys go."
    )
    text: TextConfig = TextConfig()
    contract: Contract = Contract()
    pinned: Pinned = Pinned()
    joins: list[JoinConfig] = Field([], description="Side tables, joined onto every row by key.")
    stream: StreamConfig = StreamConfig()

    @property
    def is_stream(self) -> bool:
        return any(location.startswith(("flight://", "flight+tls://", KAFKA)) for location in self.train)


class FeatureConfig(Section):
    """How a column becomes model input. Whatever is unset is inferred."""

    type: str | None = Field(
        None,
        description="`id` (categorical: one or a list), `number`, `vector` of floats, `time` (trend and calendar), "
        "free `text`, or your own as `module:Class`.",
    )
    table: Name | None = Field(None, description="id: its embedding table. Features that name the same one share it.")
    multi: Flag | None = Field(None, description="id: whether a row holds a list of IDs.")
    pooling: Literal["sum", "mean", "sqrt"] | None = Field(
        None, description="id list: the sum, the mean (default), or the sum over the root of the count."
    )
    weights: Name | None = Field(None, description="id list: a parallel list column with each ID's weight.")
    length: int | None = Field(
        None,
        ge=1,
        description="id list: the IDs kept. vector: cut or padded to this length. text: the characters read.",
    )
    padding_below: int | None = Field(None, description="id: integers below this are padding, not IDs.")
    limit: int | None = Field(None, ge=0, description="id: integers from this up are out of range.")
    text: Flag | None = Field(None, description="id: whether the column is text even where it looks numeric.")
    scale: Literal["none", "standard", "log"] | None = Field(
        None, description="number, vector: unchanged, standardised, or a signed logarithm and then standardised."
    )
    buckets: int | None = Field(None, ge=0, description="number: quantile buckets, each with an embedding. 0: none.")
    pieces: int | None = Field(None, ge=0, description="number: linear pieces between quantiles, each a dense input.")
    as_id: Flag | None = Field(None, description="number, text: whether each frequent value also gets an embedding.")
    flag_missing: Flag | None = Field(None, description="number: whether a 0/1 input marks missing values.")
    trend: int | None = Field(
        None, ge=0, description="time: the periods that the training times are cut into, for their trend. 0: no trend."
    )
    calendar: list[Literal["hour", "weekday", "day", "month"]] | None = Field(
        None, description="time: the parts embedded. Unset: all, less a day or month that training never repeats."
    )
    token_rows: int | None = Field(
        None, ge=0, description="text: the rows of the table that its words and n-grams are hashed into. 0: no table."
    )
    encoder: str | None = Field(
        None,
        description="text: a pretrained sentence encoder: `minilm`, or a folder with model.onnx and tokenizer.json.",
    )
    encoder_width: int | None = Field(None, ge=1, description="text: the length of its vectors. Training writes it.")
    options: dict[str, Any] | None = Field(None, description="Free-form settings for your own feature type.")


class SequenceConfig(Section):
    columns: Names = Field([], description="Parallel list columns or patterns, one entry per event.")
    times: Name | None = Field(None, description="The list column of event times. Needs `data.time`.")
    max_length: int | None = Field(None, ge=1, description="The newest events kept. At most 256 when unset.")
    newest: Literal["first", "last", "unknown"] | None = Field(
        None, description="The end that holds the newest event. Read from the event times when unset."
    )
    future: Literal["drop", "keep"] | None = Field(
        None, description="What becomes of events later than their row's time. Inference sets `drop`."
    )
    keep_padding: Flag | None = Field(
        None, description="Whether padded events stay in place, as a model stored without an input contract learned."
    )
    ragged: Flag | None = Field(None, description="Whether columns may differ in length; short ones are then padded.")
