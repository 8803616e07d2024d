"""The sections `data`, `features` and `sequences`: where the rows are, and what their columns mean."""

from typing import Any, Literal

from pydantic import Field

from jagline.configs.contract import Contract
from jagline.configs.section import Bytes, Flag, Name, Names, Section
from jagline.configs.stream import JoinConfig, StreamConfig
from jagline.configs.text import TextConfig

Split = Literal["random", "tail", "time", "user", "group", "content", "last"]


KAFKA = "kafka://"
# For each of `data.train`, `data.valid` and `data.test`, this names the key of the condition that selects its rows.
WHERE_KEYS = {"train": "where", "valid": "valid_where", "test": "test_where"}


class Pinned(Section):
    """What a run fixes as it starts, so that all ranks, and a job that resumes it, read the same rows."""

    now: int | None = Field(
        default=None,
        description="The time that `now()` stands for in `data.where`, in seconds since 1970. Training writes it.",
    )
    tables: dict[Name, dict[str, int]] = Field(
        default={}, description="The snapshot that the run reads of each table, by the table's ID. Training writes it."
    )


class DataConfig(Section):
    train: Names = Field(
        [], description="Where the training rows are: files, folders, globs, URIs, a table or a stream (`--data`)."
    )
    valid: Names = Field(
        [], description="Where the validation rows are (`--valid`). When unset, they are split off the training rows."
    )
    test: Names = Field(
        [], description="Where the test rows are (`--test`). They are scored once, with the best model."
    )
    where: str | None = Field(
        None,
        description="A SQL condition that selects rows of `data.train`, such as `day >= current_date - 30`. When it "
        "is given to `evaluate`, `predict` or `recommend`, it selects among the rows that the command reads.",
    )
    valid_where: str | None = Field(None, description="A SQL condition that selects rows of `data.valid`.")
    test_where: str | None = Field(None, description="A SQL condition that selects rows of `data.test`.")
    label: Names = Field(
        [],
        description="The label column (`--label`), or one column for each task. This is a short way to write `tasks`.",
    )
    weight: Name | None = Field(None, description="The column that holds each row's weight in the loss.")
    group: Name | None = Field(
        None, description="The column, usually the user, within whose groups metrics such as group AUC are computed."
    )
    request: Name | None = Field(
        None,
        description="The column that marks rows that were shown together, which the `softmax` loss compares. A split "
        "keeps the rows of a request together.",
    )
    time: Name | None = Field(
        None, description="The column that holds each row's time. The ages of a sequence's events are counted from it."
    )
    ignore: Names = Field([], description="The columns, or patterns of columns, that never become features.")
    infer: Flag = Field(True, description="Whether the columns that `features` does not name become features too.")
    shuffle: Flag = Field(True, description="Whether the training rows are shuffled anew in each epoch.")
    valid_ratio: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="The share of the rows that is split off for validation, or 0 for none. When unset it is 0.1, but "
        "no more than about 2 million rows. In a log it is a share of the events or, if each user's last events are "
        "held out, of the users.",
    )
    train_ratio: float = Field(
        1.0, gt=0, le=1, description="The share of the training row groups to train on, counted from the first."
    )
    split: Split | None = Field(
        None,
        description="How the validation rows are chosen. `time` takes the newest by `data.time`. `group` takes whole "
        "groups of `data.split_by`, and `user` whole groups of `data.group`. `content` picks rows by a hash of their "
        "values, `random` picks them at random, and `tail` takes the last row groups. In a log, `time` takes the "
        "latest events and `last` each user's last events. When unset, it is chosen from the data.",
    )
    split_by: Names | None = Field(
        None,
        description="For the splits `group`, `content` and `time`, rows that agree in these columns stay on the same "
        "side.",
    )
    split_after: int | None = Field(
        None,
        description="For the split `time`, rows later than this time, in seconds since 1970, are used for validation. "
        "When unset, the time follows from `data.valid_ratio`.",
    )
    split_inferred: Flag | None = Field(
        None,
        description="Whether jagline chose the split, in which case a warm start chooses again for its own rows. "
        "Training writes it.",
    )
    on_error: Literal["fail", "skip"] = Field(
        "fail",
        description="Whether an unreadable training row group or a bad Kafka message stops the job, or is skipped.",
    )
    window_rows: int | None = Field(
        None,
        ge=1,
        description="The number of rows that are shuffled together in memory. When unset, it follows from the size of "
        "a row.",
    )
    profile_rows: int = Field(
        20_000_000,
        ge=1,
        description="The most rows that are read to infer the schema. They are spread evenly over the data.",
    )
    prefetch: Bytes = Field(64 << 20, ge=1, description="The bytes of ready batches that each rank keeps in its queue.")
    cache: Bytes = Field(
        2 << 30, ge=0, description="The bytes of encoded rows that each rank keeps in memory for later epochs."
    )
    transform_budget: Bytes = Field(
        256 << 20,
        ge=1,
        description="The bytes that all `count` and `label_rate` transforms together may store. Beyond that, the "
        "rarest keys are forgotten.",
    )
    text: TextConfig = TextConfig()
    contract: Contract = Contract()
    pinned: Pinned = Pinned()
    joins: list[JoinConfig] = Field([], description="The side tables that are joined onto every row by a key.")
    stream: StreamConfig = StreamConfig()

    @property
    def is_stream(self) -> bool:
        return any(location.startswith(("flight://", "flight+tls://", KAFKA)) for location in self.train)


class FeatureConfig(Section):
    """Says how a column becomes model input. Whatever is unset is inferred."""

    type: str | None = Field(
        None,
        description="How the column is read: `id` for one categorical value or a list of them, `number`, `vector` for "
        "a list of floats, `time`, `text` for free text, or your own type as `module:Class`. When unset, it is "
        "inferred.",
    )
    table: Name | None = Field(
        None,
        description="The name of the embedding table for the column's IDs. Features that name the same table share it.",
    )
    multi: Flag | None = Field(None, description="For an `id`, whether each row holds a list of IDs.")
    pooling: Literal["sum", "mean", "sqrt"] | None = Field(
        None,
        description="For a list of IDs, how their embeddings are combined. `sqrt` is the sum divided by the square "
        "root of the count. When unset it is `mean`.",
    )
    weights: Name | None = Field(
        None, description="For a list of IDs, the parallel list column that holds each ID's weight."
    )
    length: int | None = Field(
        None,
        ge=1,
        description="For a list of IDs, the most IDs that are kept. For a `vector`, the length to which it is cut or "
        "padded. For a `text`, the most characters that are read.",
    )
    padding_below: int | None = Field(
        None, description="For an `id`, integers below this value are padding, and count as missing."
    )
    limit: int | None = Field(
        None,
        ge=0,
        description="For an `id`, integers from this value up are out of range (see `embedding.out_of_range`).",
    )
    text: Flag | None = Field(
        None, description="For an `id`, whether the column is read as text even if its values look like numbers."
    )
    scale: Literal["none", "standard", "log"] | None = Field(
        None,
        description="For a `number` or a `vector`, how values are scaled. `standard` gives them a mean of 0 and a "
        "deviation of 1, and `log` takes a signed logarithm before doing so.",
    )
    buckets: int | None = Field(
        None,
        ge=0,
        description="For a `number`, how many quantile buckets it is cut into, each with an embedding. 0 means none.",
    )
    pieces: int | None = Field(
        None, ge=0, description="For a `number`, how many linear pieces between its quantiles become dense inputs."
    )
    as_id: Flag | None = Field(
        None, description="For a `number` or a `text`, whether each frequent value also gets an embedding of its own."
    )
    flag_missing: Flag | None = Field(
        None, description="For a `number`, whether an extra input of 0 or 1 marks the missing values."
    )
    trend: int | None = Field(
        None,
        ge=0,
        description="For a `time`, how many periods the training times are cut into, each with an embedding. With 0, "
        "the model sees only the calendar parts.",
    )
    calendar: list[Literal["hour", "weekday", "day", "month"]] | None = Field(
        None,
        description="For a `time`, the parts of the calendar that are embedded. When unset, all are, except `day` or "
        "`month` if the training rows span less than a month or a year.",
    )
    token_rows: int | None = Field(
        None,
        ge=0,
        description="For a `text`, the rows of the table into which its words and n-grams are hashed. With 0 there is "
        "no such table.",
    )
    encoder: str | None = Field(
        None,
        description="For a `text`, a pretrained sentence encoder: `minilm`, or a folder that holds `model.onnx` and "
        "`tokenizer.json`.",
    )
    encoder_width: int | None = Field(
        None, ge=1, description="For a `text`, the length of its encoder's vectors. Training writes it."
    )
    options: dict[str, Any] | None = Field(None, description="Free-form settings for a feature type of your own.")


class SequenceConfig(Section):
    columns: Names = Field(
        [], description="The sequence's parallel list columns, or patterns of them. Each has one entry for each event."
    )
    times: Name | None = Field(None, description="The list column that holds the events' times. It needs `data.time`.")
    max_length: int | None = Field(
        None,
        ge=1,
        description="How many of the newest events are kept. When unset, it is the longest list's length, up to 256.",
    )
    newest: Literal["first", "last", "unknown"] | None = Field(
        None,
        description="The end of the lists that holds the newest event. When unset, it is read from the events' times.",
    )
    future: Literal["drop", "keep"] | None = Field(
        None,
        description="Whether events that are later than their row's time are dropped or kept. A new model drops them.",
    )
    keep_padding: Flag | None = Field(
        None,
        description="Whether padding at the ends of the lists stays in place. It is set for older models, which were "
        "stored without an input contract and learned that way.",
    )
    ragged: Flag | None = Field(
        None,
        description="Whether the columns' lists may differ in length within a row. The shorter ones are then padded.",
    )
