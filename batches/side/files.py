"""Opens side tables from files: Parquet or text tables, and `.npy` matrices."""

import hashlib
import os
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import is_list, is_text
from jagline.batches.side.table import SideTable, VectorTable
from jagline.batches.sources.base import Source, SourceFile, UnreadableRowGroupError
from jagline.batches.sources.composing import composed
from jagline.batches.sources.contract import with_contract
from jagline.batches.sources.files import DataFile, brief, redact
from jagline.batches.sources.opening import Scoped, open_source
from jagline.batches.sources.plain import one_array
from jagline.configs.common.errors import UserError
from jagline.configs.contract import Contract
from jagline.configs.data import Pinned
from jagline.configs.section import matches
from jagline.configs.stream import JoinConfig
from jagline.configs.text import TextConfig

_CHUNK_ROWS = 1 << 16
_BLOCK_BYTES = 1 << 16
_DIGESTED_BLOCKS = 2048


class ParquetStorage(SideTable):
    """A table of features with one row per key, read into memory. `fetch` looks rows up by key, not by position.

    Args:
        path: A file, folder, glob or URI. It may be in any format that jagline reads.
        key: The column that holds each row's key.
        columns: The names or patterns of the columns to read. By default all are read.
        on: For `join`, the column of the other rows that holds the key. By default it is named like `key`.
        prefix: Text to put before each column's name.

    Raises:
        UserError: If a column does not exist, or a key is missing or repeated.

    Example:
        ```python
        import pyarrow as pa
        import pyarrow.parquet as pq
        import torch

        from jagline.batches import ParquetStorage

        pq.write_table(pa.table({"item_id": [10, 20], "price": [1.5, 4.0]}), "prices.parquet")
        storage = ParquetStorage("prices.parquet", key="item_id")
        assert storage.fetch(torch.tensor([20]), "cpu")["price"].tolist() == [4.0]
        ```
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | Source,
        key: str,
        columns: Sequence[str] = (),
        on: str | None = None,
        prefix: str = "",
    ) -> None:
        source = open_source(path)
        key = source.require(key)
        chosen = [key]
        for pattern in columns or ["*"]:
            fitting = [name for name in source.schema.names if matches(pattern, name)]
            if pattern in fitting:  # A column's exact name is not treated as a pattern.
                chosen.append(pattern)
            else:
                chosen += fitting or [source.require(pattern)]
        table = _read_all(source, list(dict.fromkeys(chosen)))
        if table.num_columns == 1:
            raise UserError(f"{source.name} would add no column beside its key {key!r}. Check the join's `columns`.")
        super().__init__(table, key, on, prefix, source.name)
        self.files = list(source.files)
        self.rules = {prefix + name: rule for name, rule in source.reading.columns.items() if name != key}
        self.categorical = frozenset(prefix + name for name in source.categorical if name != key)
        if not columns:
            self.skipped |= {prefix + name: reason for name, reason in source.skipped.items()}


def open_side_table(
    join: JoinConfig,
    text: TextConfig | None = None,
    text_columns: Collection[str] = (),
    contract: Contract | None = None,
    pinned: Pinned | None = None,
) -> SideTable:
    """Opens the table of a join.

    `text`, `text_columns` and `contract` are those of the rows to be joined. The join's own `text` overrides `text`.
    """
    # Text settings that name the columns describe one particular file, so they do not carry over.
    text = join.text or (text if text and not text.columns else None)
    side_key = join.side_key or join.key
    pinned = pinned or Pinned()
    composes = contract is None or contract.composes
    texts = [name.removeprefix(join.prefix) for name in text_columns if name.startswith(join.prefix)]
    if join.key in text_columns:
        texts.append(side_key)
    if not _is_npy(join.path):
        if join.keys or join.name:
            raise UserError(f"The join of {redact(join.path)} sets `keys` or `name`, which only a .npy matrix takes.")
        source = open_source(
            Scoped(join.path, pinned), text, texts, contract=contract and _side_contract(contract, join)
        )
        source = with_contract(source, Contract()) if composes else source
        storage = ParquetStorage(source, side_key, join.columns, join.key, join.prefix)
        storage.composes = composes
        return storage
    if join.columns or (join.side_key and (not join.keys or _is_npy(join.keys))):
        raise UserError(f"{redact(join.path)} has no named columns. Remove `columns` and `side_key` from its join.")
    matrix, file = _map_npy(join.path)
    keys, key_files = _read_keys(join.keys, join.side_key, side_key, text, texts) if join.keys else (None, [])
    keys = composed(one_array(keys)) if composes and keys is not None else keys
    mapped = DataFile(join.path, os.path.expanduser(join.path))
    with mapped.open() as stream:
        mapped.remember(stream)
    column = join.name or Path(join.path).stem
    table = VectorTable(matrix, column, join.key, keys, join.prefix, join.path, mapped.check_unchanged)
    table.composes = composes
    table.files = [file, *key_files]
    return table


def _side_contract(contract: Contract, join: JoinConfig) -> Contract:
    """Returns the rules of the columns that the join may add, under their names in the side table.

    The contract's settings for the layout of the training file are left out, since the side table is another file.
    """
    names = (name for name in contract.columns if name.startswith(join.prefix) and name != join.key)
    # With a list of keys, a joined column is a list although the side table's cells are not.
    key_rule = contract.rule(join.key)
    by_list = key_rule and key_rule.listed
    rules = {name.removeprefix(join.prefix): contract.columns[name] for name in names}
    rules = {name: rule.replace(listed=None) if by_list else rule for name, rule in rules.items()}
    return Contract(nulls=contract.nulls, columns=rules)


def _is_npy(path: str) -> bool:
    return path.lower().endswith(".npy")


def _read_keys(
    path: str, side_key: str | None, key_column: str, text: TextConfig | None, texts: Collection[str]
) -> tuple[pa.Array | pa.ChunkedArray, list[SourceFile]]:
    if _is_npy(path):
        keys, file = _map_npy(path)
        if keys.ndim != 1 or keys.dtype.kind not in "iufUS":
            raise UserError(f"{path} holds {keys.dtype} in the shape {keys.shape}. Save one number or string per row.")
        return pa.array(np.array(keys, keys.dtype.newbyteorder("="))), [file]
    source = open_source(path, text, texts)
    column = source.schema.names[0] if len(source.schema) == 1 and not side_key else source.require(key_column)
    return _read_all(source, [column]).column(0), list(source.files)


def _map_npy(path: str) -> tuple[np.ndarray, SourceFile]:
    if "://" in path:
        raise UserError(f"{redact(path)} cannot be memory-mapped. Copy it to a local disk.")
    local = os.path.expanduser(path)
    try:
        array = np.lib.format.open_memmap(local, mode="r")  # Unlike np.load, this never falls back on pickle.
        size = os.path.getsize(local)
        digest = hashlib.sha256()
        with open(local, "rb") as stream:
            for start in range(0, size, max(_BLOCK_BYTES, size // _DIGESTED_BLOCKS)):
                stream.seek(start)
                digest.update(stream.read(_BLOCK_BYTES))
    except (OSError, ValueError, EOFError) as error:
        raise UserError(
            f"Cannot read {path}: {brief(error)}. Save an array of numbers or strings with np.save."
        ) from None
    return array, SourceFile(path, len(array) if array.ndim else 0, digest.hexdigest()[:32])


def _read_all(source: Source, columns: list[str]) -> pa.Table:
    try:
        batches = [batch for part in source.row_groups for batch in source.read(part, columns, _CHUNK_ROWS)]
    except UnreadableRowGroupError as error:
        # `data.on_error=skip` never passes over the rows of a side table.
        raise UserError(str(error)) from None
    arrays = []
    for name in columns:
        chunks = [batch[name] for batch in batches]
        kind = source.schema.field(name).type
        if sum(chunk.nbytes for chunk in chunks) >= 2**31:
            kind = _large(kind)
        # The only unsafe cast is of uint64 chunks in an int64 column. They wrap around, and stay the same IDs.
        arrays.append(pa.chunked_array([chunk.cast(kind, safe=False) for chunk in chunks], kind))
    return pa.table(arrays, names=columns)


def _large(kind: pa.DataType) -> pa.DataType:
    if is_list(kind):
        return pa.large_list(_large(kind.value_type))
    if is_text(kind):
        return pa.large_string() if kind in (pa.string(), pa.large_string()) else pa.large_binary()
    return kind
