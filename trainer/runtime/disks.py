"""Gives every machine of a job the files that the others wrote, when they share no disk."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from jagline.trainer.runtime.rendezvous import PATIENCE

if TYPE_CHECKING:
    from jagline.trainer.runtime.distributed import World

_CHUNK_BYTES = 16 << 20


def keepers_of(world: "World", folder: Path) -> list[int]:
    """Returns the first rank on each disk that has a copy of the folder.

    A working folder that not all ranks can reach has a different path on each machine, which tells the disks apart.
    """
    folders = world.all_gather(str(folder))
    return sorted({folders.index(name) for name in folders})


def share_files(world: "World", folder: Path) -> None:
    keepers = keepers_of(world, folder)
    if len(keepers) == 1:
        return
    files = [path for path in folder.rglob("*") if path.is_file()] if world.rank in keepers else []
    listings = world.all_gather({path.relative_to(folder).as_posix(): path.stat().st_size for path in files})
    group = dist.new_group(keepers, timeout=PATIENCE, backend="gloo")
    if world.rank in keepers:
        for name in sorted({name for listing in listings for name in listing}):
            owners = [rank for rank in keepers if name in listings[rank]]
            if owners != keepers:
                _broadcast_file(folder / name, listings[owners[0]][name], owners[0], world.rank, group)
    world.barrier()
    if world.rank in keepers:
        dist.destroy_process_group(group)


def _broadcast_file(path: Path, size: int, source: int, rank: int, group: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("rb" if rank == source else "wb") as file:
        for start in range(0, size, _CHUNK_BYTES):
            chunk = bytearray(min(_CHUNK_BYTES, size - start))
            if rank == source:
                file.readinto(chunk)  # type: ignore[attr-defined]
            dist.broadcast(torch.frombuffer(chunk, dtype=torch.uint8), source, group)
            if rank != source:
                file.write(chunk)
