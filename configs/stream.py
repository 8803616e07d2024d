"""The sections `data.stream` and `data.joins`: rows from producers or from Kafka, and side tables."""

from typing import Literal

from pydantic import Field

from jagline.configs.section import Bytes, Flag, Name, Names, Section
from jagline.configs.text import TextConfig


class KafkaConfig(Section):
    properties: str | None = Field(
        default=None,
        description="A file of librdkafka's settings as `key=value` lines, such as those for TLS and SASL.",
    )
    start: Literal["earliest", "latest"] | None = Field(
        default=None,
        description="Where in the topic a new run starts. When unset, it starts where its `train.warm_start` stopped, "
        "or else at the earliest message.",
    )
    stop_at_end: Flag | None = Field(
        default=None,
        description="Whether the stream ends after the messages that were in the topic when the job started.",
    )


class StreamConfig(Section):
    sample: Names = Field(
        default=[],
        description="The files from which the features are inferred. When unset, the stream's first rows are used.",
    )
    sample_rows: int = Field(
        default=50_000,
        ge=1,
        description="How many of the stream's first rows are used for inference, or fewer if they take over a minute "
        "to come.",
    )
    producers: int | None = Field(
        default=1,
        ge=1,
        description="The stream ends once this many producers have connected, and all of them have closed or died. "
        "With `null` it does not end that way.",
    )
    producer_timeout: float = Field(
        default=30.0, gt=0, description="A producer counts as dead after this many seconds without a heartbeat."
    )
    idle_timeout: float | None = Field(
        default=600.0,
        gt=0,
        description="The stream ends when every rank's queue has been empty for this many seconds. With `null` it "
        "waits for ever.",
    )
    queue_batches: int = Field(
        default=16, ge=1, description="How many batches a rank queues before its senders have to wait."
    )
    queue_bytes: Bytes = Field(
        default=256 << 20,
        ge=1,
        description="How many bytes of Arrow data a rank queues before its senders have to wait.",
    )
    max_batch_bytes: Bytes = Field(
        default=64 << 20,
        ge=1,
        le=1 << 30,
        description="The bytes of the largest batch that a producer may send. A larger one is refused.",
    )
    consecutive_ports: Flag = Field(
        default=False,
        description="Whether rank r listens on the address's port plus r, which suits firewalls. Otherwise the other "
        "ranks take any free port.",
    )
    token_variable: str = Field(
        default="JAGLINE_STREAM_TOKEN",
        pattern=r"^[A-Za-z_][A-Za-z0-9_]*$",
        description="The environment variable that holds the token which producers must present. A token is required "
        "on any address but loopback.",
    )
    tls_certificate: str | None = Field(
        default=None, description="The PEM file with the certificate chain for a `flight+tls://` address."
    )
    tls_key: str | None = Field(default=None, description="The PEM file with the private key of `tls_certificate`.")
    tls_roots: str | None = Field(
        default=None,
        description="The PEM file with the root certificates by which rank 0 verifies the other ranks. When unset, it "
        "uses `tls_certificate`.",
    )
    tls_name: str | None = Field(
        default=None, description="The host name in the certificate, if it differs from the one in the address."
    )
    kafka: KafkaConfig = KafkaConfig()


class JoinConfig(Section):
    path: str = Field(
        description="Where the side table is: a file, a folder, a glob or a URI. It may also be a `.npy` matrix of "
        "vectors."
    )
    key: Name = Field(description="The column that holds the key, in the training rows or in an earlier join.")
    side_key: Name | None = Field(
        default=None, description="The side table's key column. When unset, it has the same name as `key`."
    )
    columns: Names = Field(
        default=[],
        description="The side table's columns to add, or patterns of them. When unset, all but its key are added.",
    )
    prefix: str = Field(default="", description="The text that is put before the name of each added column.")
    keys: str | None = Field(
        default=None,
        description="For a `.npy` matrix, a `.npy` array or a table that holds the key of each of its rows. When "
        "unset, the row numbers are the keys.",
    )
    name: Name | None = Field(
        default=None,
        description="For a `.npy` matrix, the name of the vector column. When unset, it is the file's name without "
        "`.npy`.",
    )
    text: TextConfig | None = Field(
        default=None, description="How a CSV side table is read. It takes the keys of `data.text`."
    )
