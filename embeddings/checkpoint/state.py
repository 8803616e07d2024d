"""Saves and loads table rows and other tensors through torch.distributed.checkpoint, independently of the plan.

Each rank writes a separate folder and makes no collective call, so a background thread can do it. A JSON index says
which rectangle of which table each tensor is. This module does not import torchrec, since export reads these too.
"""

import io
import json
import math
import os
import pickle
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.utils.serialization import config as serialization_config

from jagline.configs.common.errors import StoreError, UserError
from jagline.configs.common.store_path import Location
from jagline.configs.common.versions import check_format
from jagline.embeddings.checkpoint.shard import IDS, Shard
from jagline.embeddings.checkpoint.streamed_file import StreamedFile

FORMAT = 1
_INDEX = "index.json"
_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "TensorStorageMetadata",
        "TensorProperties",
        "ChunkStorageMetadata",
        "MetadataIndex",
        "StorageMeta",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"},
}

warnings.filterwarnings("ignore", message="torch.distributed is disabled, unavailable or uninitialized")


class _Folder(FileSystem):
    """Lets torch read or write one folder, on a disk or in a store. Only the last part of each path is used.

    The caller commits the folder as a whole, so the metadata is written under its final name and never renamed.
    """

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self.written: dict[str, StreamedFile] = {}

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Generator[io.IOBase, None, None]:
        name = Path(path).name.removesuffix(".tmp")
        stream: Any
        if "w" in mode:
            stream = StreamedFile(self._folder / name)
            self.written[name] = stream
        else:
            stream = (self._folder / name).open(mode)
        with stream:
            yield stream

    def exists(self, path: str | os.PathLike[str]) -> bool:
        return False

    def mkdir(self, path: str | os.PathLike[str]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)

    def rename(self, path: str | os.PathLike[str], new_path: str | os.PathLike[str]) -> None:
        pass


class _StagingPlanner(dcp.DefaultSavePlanner):
    """Copies each piece's tensors to the host only as they are written, all through one buffer.

    The writer keeps every tensor that it is given until its file is closed, so separate copies would add up to the size
    of the tables.
    """

    def __init__(self, sources: Mapping[str, tuple[Shard, str]]) -> None:
        super().__init__()
        self._sources = sources
        largest = max((piece.nbytes for piece, _ in sources.values()), default=0)
        self._buffer = torch.empty(largest // 8 + 1, dtype=torch.int64)

    def resolve_data(self, write_item: dcp.WriteItem) -> Any:
        if write_item.index.fqn not in self._sources:
            return super().resolve_data(write_item)
        piece, name = self._sources[write_item.index.fqn]
        tensor = piece.tensors[name]
        if piece.selection is not None or not tensor.is_cpu:
            shape = (len(piece.rows), *tensor.shape[1:])
            staged = self._buffer.view(tensor.dtype)[: math.prod(shape)].view(shape)
            if piece.selection is not None and tensor.is_cpu:
                tensor = torch.index_select(tensor, 0, piece.selection, out=staged)
            else:
                tensor = staged.copy_(piece.tensor(name))
        # The writer copies any tensor that is a view. Going through NumPy makes the same memory look like a whole
        # tensor.
        return torch.from_numpy(tensor.numpy())


def write_state(folder: Location, pieces: Iterable[Shard], others: Mapping[str, Tensor]) -> dict[str, str]:
    """Writes table pieces, and `others` under their own names. Returns each file's checksum; the caller syncs them."""
    tensors = {f"other/{name}": tensor for name, tensor in others.items()}
    index = []
    sources = {}
    for number, piece in enumerate(pieces):
        index.append([piece.table, piece.rows.start, piece.rows.stop, piece.columns.start, piece.columns.stop])
        for name, tensor in piece.tensors.items():
            sources[f"{number}/{name}"] = piece, name
            # Only the shape and type of this tensor are read.
            tensors[f"{number}/{name}"] = tensor[: len(piece.rows)]
    # Copying ahead would open a CUDA context on GPU 0.
    writer = dcp.FileSystemWriter(folder.name, sync_files=False, per_thread_copy_ahead=0)
    files = _Folder(folder)
    writer.fs = files
    try:
        # torch's CRC is not needed, since `StreamedFile` checksums whole files with a far faster hash.
        with serialization_config.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
            dcp.save(tensors, storage_writer=writer, planner=_StagingPlanner(sources), no_dist=True)
    except dcp.CheckpointException as wrapped:
        raise _first_cause(wrapped) from None
    with files.create_stream(_INDEX, "wb") as file:
        file.write(json.dumps({"format": FORMAT, "pieces": index}).encode())
    return {name: file.digest.hexdigest() for name, file in files.written.items()}


def host_copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def _first_cause(wrapped: dcp.CheckpointException) -> BaseException:
    """Returns the error that torch has wrapped: that of a full disk or an unreachable store, if there is one."""
    error, _ = next(iter(wrapped.failures.values()))
    cause = error
    while cause.__context__ is not None and not isinstance(cause, OSError | StoreError):
        cause = cause.__context__
    return cause if isinstance(cause, OSError | StoreError) else error


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name in ("PosixPath", "WindowsPath"):
            return Path
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


@contextmanager
def _reporting_deletion(folder: Location) -> Iterator[None]:
    """Reports a checkpoint that vanishes.

    In a store, a reader without write access cannot stop a job from pruning it.
    """
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{folder} was deleted while it was being read. Run the command again.") from None


class _Reader(dcp.FileSystemReader):
    """Unpickles `.metadata` with an allow-list, which torch's reader lacks. Tensors already load `weights_only`."""

    def __init__(self, folder: Location) -> None:
        super().__init__(folder.name)
        self.fs = _Folder(folder)
        self._folder = folder

    @cached_property
    def metadata(self) -> dcp.Metadata:
        path = self._folder / ".metadata"
        try:
            with _reporting_deletion(self._folder), path.open("rb") as file:
                metadata: dcp.Metadata = _MetadataUnpickler(file).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise UserError(f"Refusing to read {path}: {error}.") from None
        return metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.metadata

    @cached_property
    def _entries_by_prefix(self) -> dict[str, dict[str, Any]]:
        groups: dict[str, dict[str, Any]] = {}
        for key, entry in self.metadata.state_dict_metadata.items():
            groups.setdefault(key.partition("/")[0] + "/", {})[key] = entry
        return groups

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        stored = self._entries_by_prefix.get(prefix, {})
        tensors = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in stored.items()}
        if tensors:
            # `dcp.load` is avoided because each call of it goes over everything in the checkpoint.
            planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
            planner.set_up_planner(tensors, self.metadata)
            self.set_up_storage_reader(self.metadata, True)
            with _reporting_deletion(self._folder):
                self.read_data(planner.create_local_plan(), planner).wait()
        return {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}


@dataclass(frozen=True)
class StoredPiece:
    """The index entry of one stored shard."""

    table: str
    rows: range
    columns: range
    # the index of the folder that holds it
    folder: int
    # its number within that folder
    number: int


class StoredTables:
    """Reads the folders that all ranks wrote with `write_state`."""

    def __init__(self, folders: Sequence[Location]) -> None:
        self._readers = [_Reader(folder) for folder in folders]
        self.pieces: list[StoredPiece] = []
        self._by_table: dict[str, list[StoredPiece]] = {}
        for folder_index, folder in enumerate(folders):
            with _reporting_deletion(folder):
                index = json.loads((folder / _INDEX).read_text())
            check_format(index["format"], FORMAT, folder)
            for number, (table, first_row, end_row, first_column, end_column) in enumerate(index["pieces"]):
                piece = StoredPiece(
                    table, range(first_row, end_row), range(first_column, end_column), folder_index, number
                )
                self.pieces.append(piece)
                self._by_table.setdefault(table, []).append(piece)

    def read(self, piece: StoredPiece) -> Shard:
        tensors = self._readers[piece.folder].tensors(f"{piece.number}/")
        return Shard(piece.table, piece.rows.start, piece.columns.start, tensors)

    def others(self) -> dict[str, Tensor]:
        return {name: tensor for reader in self._readers for name, tensor in reader.tensors("other/").items()}

    def shards(self, table: str) -> Iterator[Shard]:
        return (self.read(piece) for piece in self._by_table.get(table, []))

    def weights(self, table: str) -> tuple[Tensor, Tensor | None]:
        """Returns a whole table's weights as float32 and, for a dynamic table, the IDs of its rows."""
        pieces = self._by_table.get(table, [])
        rows = max((piece.rows.stop for piece in pieces), default=0)
        columns = max((piece.columns.stop for piece in pieces), default=0)
        whole = Shard(table, 0, 0, {"weight": torch.empty(rows, columns)})
        chunks = []
        for shard in self.shards(table):
            if IDS in shard.tensors:
                chunks.append((shard.tensors["weight"].float(), shard.tensors[IDS]))
            else:
                whole.copy_from(shard)
        if chunks:
            return torch.cat([weights for weights, _ in chunks]), torch.cat([ids for _, ids in chunks])
        return whole.tensors["weight"], None
