"""The ranks and the memory that a plan is made for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cluster:
    world_size: int
    local_size: int  # ranks per machine
    device_type: str
    device_bytes: int  # per GPU
    host_bytes: int  # per machine
    batch_size: int  # per rank
