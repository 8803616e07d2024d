"""`data.stream` and `data.joins`: rows from producers or Kafka, and side tables."""

from typing import Literal

from pydantic import Field

from jagline.configs.section import Bytes, Flag, Name, Names, Section
from jagline.configs.text import TextConfig


class KafkaConfig(Section):
    properties: str | None = Field(
        default=None, description="A file of librdkafka's settings as `key=value` lines, for TLS, SASL and the like."
    )
    start: Literal["earliest", "latest"] | None = Field(
        default=None,
        description="Where a new run starts in the topic. Unset: where its `train.warm_start` stopped, or `earliest`.",
    )
    stop_at_end: Flag | None = Field(
        default=None, description="Whether the stream ends with the messages that were there when the job started."
    )


class StreamConfig(Section):
    sample: Names = Field(default=[], description="Files to infer the features from. Unset: the stream's first rows.")
    sample_rows: int = Field(default=50_000, ge=1, description="How many first rows; fewer if they take over a minute.")
    producers: int | None = Field(
        default=1,
        ge=1,
        description="The stream ends once this many have come and all have closed or died. `null`: never.",
    )
    producer_timeout: float = Field(
        default=30.0, gt=0, description="Seconds with no heartbeat until a producer counts as dead."
    )
    idle_timeout: float | None = Field(
        default=600.0,
        gt=0,
        description="The stream ends after this many seconds with every queue empty. `null`: never.",
    )
    queue_batches: int = Field(default=16, ge=1, description="Batches that a rank queues before its senders wait.")
    queue_bytes: Bytes = Field(
        default=256 << 20, ge=1, description="Arrow bytes that a rank queues before its senders wait."
    )
    max_batch_bytes: Bytes = Field(
        default=64 << 20, ge=1, le=1 << 30, description="A larger batch is refused to its sender."
    )
    consecutive_ports: Flag = Field(
        default=False,
        description="Rank r listens on the address's port plus r, for firewalls. Otherwise on any free port.",
    )
    token_variable: str = Field(
        default="JAGLINE_STREAM_TOKEN",
        pattern=r"^[A-Za-z_][A-Za-z0-9_]*$",
        description="The environment variable with the token that producers must present. Required beyond loopback.",
    )
    tls_certificate: str | None = Field(
        default=None, description="A PEM certificate chain, for a `flight+tls://` address."
    )
    tls_key: str | None = Field(default=None, description="The PEM file with that certificate's private key.")
    tls_roots: str | None = Field(
        default=None,
        description="PEM roots by which rank 0 verifies the other ranks. The certificate itself when unset.",
    )
    tls_name: str | None = Field(
        default=None, description="The host name in the certificate, if it is not the address's."
    )
    kafka: KafkaConfig = KafkaConfig()


class JoinConfig(Section):
    path: str = Field(description="The side table: a file, a folder, a glob or a URI; or a `.npy` matrix of vectors.")
    key: Name = Field(description="The column of the training rows, or of an earlier join, that holds the key.")
    side_key: Name | None = Field(
        default=None, description="The side table's key column. The same as `key` when unset."
    )
    columns: Names = Field(
        default=[], description="The side table's columns or patterns to add. All but its key when unset."
    )
    prefix: str = Field(default="", description="Put before the name of each added column.")
    keys: str | None = Field(
        default=None,
        description="`.npy`: a `.npy` array or a table with each row's key. Row numbers are the keys when unset.",
    )
    name: Name | None = Field(
        default=None, description="`.npy`: the name of the vector column. The file's stem when unset."
    )
    text: TextConfig | None = Field(default=None, description="How to read a CSV side table, as in `data.text`.")
