"""`data.stream` and `data.joins`: rows from producers, and side tables."""

from pydantic import Field

from jagline.configs.section import Name, Section


class StreamConfig(Section):
    queue_batches: int = Field(16, ge=1, description="Batches that a rank queues before its senders wait.")


class JoinConfig(Section):
    path: str = Field(description="The side table: a file, a folder, a glob or a URI.")
    key: Name = Field(description="The column of the training rows that holds the key.")
