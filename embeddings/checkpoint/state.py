"""Table rows and other tensors on disk, through torch.distributed.checkpoint, in a form that knows no plan.

Each rank writes one checkpoint folder of its own, with no collective, so that a background thread can do it. A JSON
index says which rectangle of which table each tensor is. No torchrec here: export reads these too.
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
    """One new or finished folder, on a disk or in a store. torch knows its files by their names alone.

    The caller commits the folder as a whole, so the metadata is written under its final name, and never renamed.
    """

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self.written: dict[str, StreamedFile] = {}

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Generator[io.IOBase, None, None]:
        name = Path(path).name.removesuffix(".tmp")
        stream: Any
        if "w" in mode:
            stream = self.written[name] = StreamedFile(self._folder / name)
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


class _OneAtATime(dcp.DefaultSavePlanner):
    """Brings each piece's tensors to the host only as they are written, all through one buffer.

    The writer keeps every tensor that it is given until its file is closed, so fresh copies would add up to the tables.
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
        # The same memory as a storage of its own, since the writer copies every view.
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
            tensors[f"{number}/{name}"] = tensor[: len(piece.rows)]  # read only for its shape and type
    # Copying ahead would open a context on GPU 0.
    writer = dcp.FileSystemWriter(folder.name, sync_files=False, per_thread_copy_ahead=0)
    writer.fs = files = _Folder(folder)
    try:
        # Whole files are checksummed, with a far faster hash.
        with serialization_config.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
            dcp.save(tensors, storage_writer=writer, planner=_OneAtATime(sources), no_dist=True)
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
    """torch.save buries a full disk, or a store that is down, under errors of its own."""
    error = cause = next(iter(wrapped.failures.values()))[0]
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
def _still_there(folder: Location) -> Iterator[None]:
    """In a store, a reader that may not write cannot keep a live job from pruning the checkpoint."""
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{folder} was deleted while it was being read. Run the command again.") from None


class _Reader(dcp.FileSystemReader):
    """The stock reader unpickles `.metadata` without limit. Tensors it already loads with `weights_only`."""

    def __init__(self, folder: Location) -> None:
        super().__init__(folder.name)
        self.fs = _Folder(folder)
        self._folder = folder

    @cached_property
    def metadata(self) -> dcp.Metadata:
        path = self._folder / ".metadata"
        try:
            with _still_there(self._folder), path.open("rb") as file:
                metadata: dcp.Metadata = _MetadataUnpickler(file).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise UserError(f"Refusing to read {path}: {error}.") from None
        return metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.metadata

    @cached_property
    def _groups(self) -> dict[str, dict[str, Any]]:
        groups: dict[str, dict[str, Any]] = {}
        for key, entry in self.metadata.state_dict_metadata.items():
            groups.setdefault(key.partition("/")[0] + "/", {})[key] = entry
        return groups

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        stored = self._groups.get(prefix, {})
        tensors = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in stored.items()}
        if tensors:
            # Not `dcp.load`, each call of which goes over all that the checkpoint holds.
            planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
            planner.set_up_planner(tensors, self.metadata)
            self.set_up_storage_reader(self.metadata, True)
            with _still_there(self._folder):
                self.read_data(planner.create_local_plan(), planner).wait()
        return {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}


@dataclass(frozen=True)
class StoredPiece:
    table: str
    rows: range
    columns: range
    folder: int
    number: int


class StoredTables:
    """The folders that all ranks wrote with `write_state`."""

    def __init__(self, folders: Sequence[Location]) -> None:
        self._readers = [_Reader(folder) for folder in folders]
        self.pieces: list[StoredPiece] = []
        self._by_table: dict[str, list[StoredPiece]] = {}
        for place, folder in enumerate(folders):
            with _still_there(folder):
                index = json.loads((folder / _INDEX).read_text())
            check_format(index["format"], FORMAT, folder)
            for number, (table, *bounds) in enumerate(index["pieces"]):
                self.pieces.append(StoredPiece(table, range(*bounds[:2]), range(*bounds[2:]), place, number))
                self._by_table.setdefault(table, []).append(self.pieces[-1])

    def read(self, piece: StoredPiece) -> Shard:
        tensors = self._readers[piece.folder].tensors(f"{piece.number}/")
        return Shard(piece.table, piece.rows.start, piece.columns.start, tensors)

    def others(self) -> dict[str, Tensor]:
        return {name: tensor for reader in self._readers for name, tensor in reader.tensors("other/").items()}

    def shards(self, table: str) -> Iterator[Shard]:
        return (self.read(piece) for piece in self._by_table.get(table, []))

    def weights(self, table: str) -> tuple[Tensor, Tensor | None]:
        """One whole table's weights as float32, and for a dynamic table the IDs of its rows."""
        pieces = self._by_table.get(table, [])
        rows, columns = (
            max((getattr(piece, axis).stop for piece in pieces), default=0) for axis in ("rows", "columns")
        )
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
